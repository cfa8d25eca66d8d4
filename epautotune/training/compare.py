"""How far two outcomes are apart. Every rank reaches the same verdict."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.training.decoder import is_expert
from epautotune.training.under_test import Outcome, is_per_token


class Bounds(NamedTuple):
    """Relative errors that rounding stays below."""

    loss: float
    parameter: float
    token: float


FP32_BOUNDS = Bounds(1e-5, 2e-4, 2e-4)
BF16_BOUNDS = Bounds(2e-3, 0.05, 0.15)
FP8_BOUNDS = Bounds(2e-3, 0.1, 0.25)


class Difference(NamedTuple):
    name: str
    error: float  # infinite for a value that is not finite
    bound: float
    rank: int
    part: int  # the index of the worst token or local expert

    @property
    def too_large(self) -> bool:
        return self.error > self.bound

    def __str__(self) -> str:
        what = "the loss" if self.name == "loss" else f"the gradient of {self.name}"
        unit = "token" if is_per_token(self.name) else "local expert" if is_expert(self.name) else None
        where = f"rank {self.rank}" + (f", {unit} {self.part}" if unit else "")
        if math.isinf(self.error):
            return f"{what} is not finite ({where})"
        return f"{what} is off by {self.error:.2g} ({where}; the bound is {self.bound:g})"


def compare(got: Outcome, expected: Outcome, bounds: Bounds) -> list[Difference]:
    """Collective. The worst error over all ranks of each gradient, in backward order, and then of the loss."""
    factor = expected.loss_scale / got.loss_scale
    worst = {name: _worst(name, grad.float() * factor, expected.grads[name]) for name, grad in got.grads.items()}
    worst["loss"] = _worst("loss", got.loss, expected.loss)
    mine = torch.stack(list(worst.values()))
    table = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(table, mine)
    differences = []
    for name, by_rank in zip(worst, torch.stack(table, 1).tolist(), strict=True):
        rank, (error, index) = max(enumerate(by_rank), key=lambda entry: entry[1][0])
        bound = bounds.loss if name == "loss" else bounds.token if is_per_token(name) else bounds.parameter
        differences.append(Difference(name, error, bound, rank, int(index)))
    return differences


def _worst(name: str, got: Tensor, expected: Tensor) -> Tensor:
    """The largest relative L2 error of a token, of an expert or of the whole, and its index."""
    parts = len(got) if is_per_token(name) or is_expert(name) else 1
    expected = expected.float().reshape(parts, -1)
    sizes, gaps = expected.norm(dim=1), (got.reshape(parts, -1) - expected).norm(dim=1)
    # A part that is small by cancellation has the rounding errors of a typical one.
    typical = sizes.square().mean().sqrt()
    errors = torch.where(gaps == 0, 0, gaps / torch.maximum(sizes, typical).clamp(min=1e-30))
    error, index = errors.nan_to_num(math.inf, math.inf).max(0)
    return torch.stack([error, index.float()])
