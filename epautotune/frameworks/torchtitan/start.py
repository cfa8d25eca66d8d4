"""What every torchtitan release does with its [deepep] table: switch epautotune on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from epautotune.errors import InputError
from epautotune.frameworks.process import is_first_rank, switched_off
from epautotune.frameworks.switch import load_switch, switch_on
from epautotune.frameworks.torchtitan.table import changed_keys
from epautotune.log import ensure_visible, logger

_FIXING = ("result", "baseline", "num_sms", "nvl_buffer_size", "rdma_buffer_size")
_DRY_RUNS = ("fake_backend", "local_tensor", "fake", "real_pp_fake_spmd")


def is_asked_for(job: Any) -> bool:
    """Tell whether the job wants winners. A dry run does not, as its ranks are not real."""
    table = getattr(job, "deepep", None)
    dry_run = any(getattr(job.comm, key, None) in _DRY_RUNS for key in ("mode", "backend"))  # 0.4 renamed the key
    asked = getattr(table, "autotune", False) or any(getattr(table, key, None) is not None for key in _FIXING)
    return bool(asked) and not dry_run and not switched_off()


def warn(message: str) -> None:
    ensure_visible()
    if is_first_rank():
        logger.warning("%s", message)


def start(job: Any, backends: Sequence[str], dump_folder: str) -> None:
    """Switch on with the job's table, before torchtitan builds the buffer of one of `backends`."""
    table = {"autotune": False, "save_to": str(Path(dump_folder, "epautotune.json")), **changed_keys(job.deepep)}
    if (backend := table.get("backend", "deepep")) not in ("deepep", *backends):
        known = " or ".join(f'"{name}"' for name in backends)
        raise InputError(f'[deepep] backend = "{backend}", but this torchtitan runs on {known}. Remove the key.')
    staged = job.parallelism.pipeline_parallel_degree > 1  # and a stage may have no MoE layer
    switch_on(load_switch({"deepep": {**table, "backend": backend}}), quiet=staged)
