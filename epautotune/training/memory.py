"""Refusing a model that cannot fit, before the start-up hook spends its time or the host kills a rank."""

import contextlib
from collections.abc import Iterator

import torch

from epautotune.cluster.hardware import total_bytes
from epautotune.cluster.placement import group_size
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.training.settings import expert_shard_degree, shard_degree

_GB = 2**30
_TRAINED_BYTES = 16  # FP32 weight, gradient and Adam's two moments
_REMEDY = "Lower [model] n_layers or moe_inter_dim, which do not change the traffic of a call"


def check_train_fits(config: Config, device: torch.device, world_size: int) -> None:
    size = group_size(config, world_size)
    shards = size * expert_shard_degree(shard_degree(config, world_size) or 1, size)
    check_fits(config, device, _TRAINED_BYTES / shards)


def check_fits(config: Config, device: torch.device, bytes_per_weight: float) -> None:
    model = config.model
    needed = bytes_per_weight * model.n_layers * model.num_experts * 3 * model.dim * model.expert_width
    if needed > (total := total_bytes(device)):
        raise InputError(
            f"{config.origin}: the experts of {model.n_layers} layer(s) alone need {needed / _GB:.1f} GB on each rank, "
            f"which has {total / _GB:.1f} GB. {_REMEDY}."
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise RunError(f"this rank ran out of memory. {_REMEDY}, or set [activation_checkpoint] mode.") from None
