"""What the kernels do: move rows between the ranks. All tensors here are on the CPU.

A row's source is a pair of the rank that sent it and the token's index there.
"""

import collections
import os

import torch
import torch.distributed as dist

from tests.cudasim.device import exchange
from tests.cudasim.extension.binding import not_simulated, require_on_device

recent_calls = collections.deque(maxlen=64)  # for tests to see which settings reached the extension


def ranks_per_host():
    return int(os.environ["CUDASIM_RANKS_PER_HOST"])


def require_whole_job(rank, num_ranks):
    not_simulated(subgroups=(rank, num_ranks) != (dist.get_rank(), dist.get_world_size()))


def meet(call, value=None):
    """Returns every rank's value. `call` is a dict of what the ranks must agree on."""
    recent_calls.append(call)
    calls, values = zip(*exchange((call, value)), strict=True)
    for other in calls:
        require_on_device(other == call, f"this rank is in {call}, and another in {other}")
    return values


def _pack(tensors):
    """Pickle is slow with tensors, and numpy has neither BF16 nor FP8."""
    return [None if tensor is None else tensor.contiguous().view(torch.uint8).numpy() for tensor in tensors]


def _joined(parts, chosen, like):
    """The chosen rows of each rank's packed tensor, rank after rank."""
    if like is None:
        return None
    rows = [torch.from_numpy(part)[wanted] for part, wanted in zip(parts, chosen, strict=True)]
    return torch.cat(rows).view(like.dtype)


def scatter(call, in_rank, columns):
    """Sends each token's row of every column to the ranks that `in_rank` names.

    Returns the columns that arrive, ordered by source, their sources, and the row counts by sender and receiver.
    """
    masks, *packed = zip(*meet(call, _pack([in_rank, *columns])), strict=True)
    masks = [torch.from_numpy(mask).bool() for mask in masks]
    tokens = [mask[:, dist.get_rank()].nonzero()[:, 0] for mask in masks]
    sources = torch.cat([torch.stack([torch.full_like(each, rank), each], 1) for rank, each in enumerate(tokens)])
    arrived = [_joined(parts, tokens, column) for parts, column in zip(packed, columns, strict=True)]
    return arrived, sources, torch.stack([mask.sum(0) for mask in masks])


def send_back(call, sources, columns):
    """Returns rows to their sources. Gives the columns that arrive, and each row's sender and token."""
    all_sources, *packed = zip(*meet(call, [sources.numpy(), *_pack(columns)]), strict=True)
    all_sources = [torch.from_numpy(each) for each in all_sources]
    mine = [each[:, 0] == dist.get_rank() for each in all_sources]
    tokens = [each[wanted, 1].long() for each, wanted in zip(all_sources, mine, strict=True)]
    senders = torch.cat([torch.full_like(each, rank) for rank, each in enumerate(tokens)])
    arrived = [_joined(parts, mine, column) for parts, column in zip(packed, columns, strict=True)]
    return arrived, senders, torch.cat(tokens)


def add_up(rows, tokens, num_tokens, biases=()):
    """Sums each token's rows in FP32, and rounds once."""
    if rows is None:
        return None
    require_on_device(bool((tokens < num_tokens).all()), "all ranks use handles of the same dispatch")
    total = torch.zeros(num_tokens, rows.size(1), dtype=torch.float32).index_add_(0, tokens, rows.float())
    return sum((bias for bias in biases if bias is not None), total).to(rows.dtype)


def local_experts(topk_idx, experts_per_rank):
    """Returns the ids as this rank numbers its experts, with -1 for the others', and each expert's row count."""
    ids = topk_idx - dist.get_rank() * experts_per_rank
    here = (ids >= 0) & (ids < experts_per_rank)
    return ids.masked_fill(~here, -1), ids[here].bincount(minlength=experts_per_rank)


def unused(*shape):
    """A tensor of a handle whose shape later calls check, and whose values only real kernels read."""
    return torch.zeros(shape, dtype=torch.int32)
