"""What every torchtitan release does once its ranks are up: find the winners and apply them."""

from typing import Any

import torch.distributed as dist

from epautotune import hook
from epautotune.config.load import load_config
from epautotune.errors import InputError
from epautotune.frameworks.apply import apply
from epautotune.frameworks.switch import switched_off
from epautotune.frameworks.torchtitan.table import changed_keys
from epautotune.log import ensure_visible, logger

_FIXING = ("result", "num_sms", "nvl_buffer_size", "rdma_buffer_size")


def is_asked_for(job: Any) -> bool:
    """Tell whether the job wants winners. A dry run does not, as its ranks are not real."""
    table = getattr(job, "deepep", None)
    dry_run = getattr(job.comm, "mode", None) in ("fake_backend", "local_tensor")
    asked = getattr(table, "autotune", False) or any(getattr(table, key, None) is not None for key in _FIXING)
    return bool(asked) and not dry_run and not switched_off()


def warn(message: str) -> None:
    ensure_visible()
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.warning("%s", message)


def router_shape(router: Any, dim: int) -> dict[str, int]:
    """Build the [model] table from a router or its config."""
    keys = ("num_experts", "top_k", "num_expert_groups", "num_limited_groups")
    return {"dim": dim, **{key: value for key in keys if (value := getattr(router, key, None))}}


def start(
    job: Any,
    backend: str,
    shape: dict[str, int],
    group: dist.ProcessGroup | None,
    *,
    tensor_shards: int,
    warn_unused: bool,
    builds: bool = True,
) -> None:
    """Find and apply the winners, on all ranks. `tensor_shards` tensor-parallel ranks share out a batch's tokens.

    With `builds`, cached winners are checked on a buffer that torchtitan then adopts.
    """
    table, parallelism = changed_keys(job.deepep), job.parallelism
    if table.get("backend", "deepep") not in ("deepep", backend):
        raise InputError(
            f'[deepep] backend = "{table["backend"]}", but this torchtitan runs on "{backend}". Remove the key.'
        )
    kept = (
        "expert_parallel_degree",
        "context_parallel_degree",
        "pipeline_parallel_degree",
        "pipeline_parallel_microbatch_size",
    )
    config = load_config(
        {
            "model": shape,
            "training": {key: getattr(job.training, key) for key in ("local_batch_size", "seq_len")},
            "parallelism": {"tensor_parallel_degree": tensor_shards, **{k: getattr(parallelism, k) for k in kept}},
            "deepep": {**table, "backend": backend},
        }
    )
    result = hook.start(config, group) if builds else hook.resolve(config, group)
    if group is not None:
        apply(result, warn_unused=warn_unused)
