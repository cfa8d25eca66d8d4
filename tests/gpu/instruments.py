"""What the rig adds inside a job's processes: a GPU id for each rank, a log of DeepEP's calls, and planted faults.

Calls are watched at DeepEP's compiled extension, so the log holds what the kernels were given.
"""

import functools
import json
import os
from pathlib import Path

DELAY_CYCLES = 10**8  # about 50 ms, which is many of the time slices that two processes take on one GPU


class _Properties:
    def __init__(self, real):
        self._real, self.uuid = real, f"{str(real.uuid)[:-4]}{int(os.environ['RIG_SHARING_RANK']):04x}"

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_real"), name)


def give_gpu_a_uuid_by_rank(torch):
    """Make a shared GPU look like one for each rank, since epautotune refuses a group with the same id twice."""
    if "RIG_SHARING_RANK" in os.environ:
        real = torch.cuda.get_device_properties
        torch.cuda.get_device_properties = functools.wraps(real)(lambda device=None: _Properties(real(device)))


def watch_v1(extension):
    if not hasattr(extension, "Config"):  # DeepEP 2.5 has no V1
        return

    class Config(extension.Config):
        def __init__(self, num_sms=20, num_max_nvl_chunked_send_tokens=6, *args, **kwargs):
            super().__init__(num_sms, num_max_nvl_chunked_send_tokens, *args, **kwargs)
            self.rig_setting = num_sms, num_max_nvl_chunked_send_tokens  # the real one shows Python neither

    def setting(op, args, kwargs):
        return next(value.rig_setting for value in (*args, *kwargs.values()) if isinstance(value, Config))

    extension.Config = Config
    extension.Buffer = _watched(extension.Buffer, setting, ("intranode_dispatch", "intranode_combine"))


def watch_hybrid_ep(extension):
    def setting(op, args, kwargs):
        config = kwargs["handle"].config
        return getattr(config, f"num_of_blocks_{op}_api"), getattr(config, f"num_of_tokens_per_chunk_{op}_api")

    methods = "dispatch", "combine", "dispatch_with_permute", "combine_with_unpermute"
    extension.HybridEPBuffer = _watched(extension.HybridEPBuffer, setting, methods)


def _watched(kind, setting, methods):
    def watching(name):
        def method(self, *args, **kwargs):
            op = "dispatch" if "dispatch" in name else "combine"
            _before_call(op, *setting(op, args, kwargs))
            return getattr(kind, name)(self, *args, **kwargs)

        return method

    return type(kind.__name__, (kind,), {name: watching(name) for name in methods})


def _before_call(op, num_sms, chunk):
    import torch

    plan = json.loads(os.environ["RIG_PLAN"])
    backward = torch._C._current_graph_task_id() != -1
    with Path(plan["log"], f"{os.getpid()}.jsonl").open("a") as log:
        log.write(json.dumps([op, backward, num_sms, chunk]) + "\n")
    if [op, num_sms, chunk] == plan["trap"]:
        torch._assert_async(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()  # or V1's host would wait 100 s for a count from the dead context
    if plan["fast_sms"] not in (None, num_sms):
        torch.cuda._sleep(DELAY_CYCLES)
