"""What every release of torchtitan needs to train on CPU ranks. Import it before torchtitan.

Their parser, trainer, models, parallelism and DeepEP glue run as released. Replaced are the device queries, the data,
and imports that these jobs never call into.
"""

import contextlib
import sys
import types
from unittest import mock

import torch
import torch._utils
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

_TRITON_KERNELS = ("torchtitan.models.moe.kernels", "torchtitan.distributed.minimal_async_ep.kernels")
for _name in ("datasets", "datasets.distributed", "tokenizers", "torch.utils.tensorboard", *_TRITON_KERNELS):
    sys.modules[_name] = mock.MagicMock()

_DEVICE = types.SimpleNamespace(
    set_device=lambda device: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    synchronize=lambda: None,
    empty_cache=lambda: None,
    reset_peak_memory_stats=lambda: None,
    memory_stats=lambda device: {},
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**30),
)


@contextlib.contextmanager
def importing_torchtitan():
    with (
        mock.patch.object(torch._utils, "_get_available_device_type", lambda: "cpu"),
        mock.patch.object(torch._utils, "_get_device_module", lambda kind: _DEVICE),
    ):
        yield


def _impl_on_cpu(library, name, *args, impl=torch.library.impl, **kwargs):
    """torchtitan registers its two DeepEP ops for CUDA only."""
    return impl(library, name, *(["CPU"] if getattr(library, "ns", None) == "deepep" else args), **kwargs)


def _custom_op_on_cpu(name, *args, custom_op=torch.library.custom_op, **kwargs):
    """So it does its four Hybrid-EP ops."""
    return custom_op(name, *args, **kwargs | ({"device_types": "cpu"} if name.startswith("hybridep::") else {}))


def _divide_after_summing(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """Gloo has no reduction that scales."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


torch.library.impl, FSDPModule.set_gradient_divide_factor = _impl_on_cpu, _divide_after_summing
torch.library.custom_op = _custom_op_on_cpu
torch.histc = lambda values, *args, histc=torch.histc, **kwargs: histc(values.float(), *args, **kwargs).to(values.dtype)
vars(dist).setdefault("set_timeout", dist.distributed_c10d._set_pg_timeout)  # torchtitan 0.3 wants a newer torch


class Batches:
    """The same random tokens at every step, so that the loss must fall."""

    def __init__(self, batch_size, seq_len):
        tokens = torch.randint(256, (batch_size, seq_len + 1), generator=torch.Generator().manual_seed(dist.get_rank()))
        self.inputs, self.labels = {"input": tokens[:, :-1]}, tokens[:, 1:]

    def __iter__(self):
        while True:
            yield dict(self.inputs), self.labels
