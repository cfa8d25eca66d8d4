"""The `torch` back end: plain all-to-all over gloo or NCCL, in V1's layout and row order.

`nvl_chunk` is the rows per peer in one message (0: all of them), and `num_sms / 2` the messages in flight.
Calls finish before they return, so `overlap` changes nothing.
"""

import itertools
from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.space.settings import BufferSize, Setting
from epautotune.space.target import Target
from epautotune.transports.protocol import Backend, Payload, Pending, Received, Route


class _Plan(NamedTuple):
    tokens: Tensor  # the token behind each sent row, by destination and then by token
    sent: list[int]  # rows per peer
    received: list[int]
    longest: int  # the most rows between any two ranks, which fixes the number of messages for all


class AllToAll(Backend):
    def __init__(self, target: Target, group: dist.ProcessGroup | None, device: torch.device, size: BufferSize) -> None:
        super().__init__(target, group, device, size)
        self._rank, self._size = (group.rank(), group.size()) if group else (0, 1)

    def dispatch(
        self, x: Payload, topk_idx: Tensor, topk_weights: Tensor, setting: Setting, overlap: bool = False
    ) -> Pending[Received]:
        plan, counts = self._plan(topk_idx)
        columns = [*(x if isinstance(x, tuple) else [x]), topk_idx, topk_weights]
        *rows, idx, weights = (self._send(column, plan, setting) for column in columns)
        local_experts = self.target.workload.num_experts // self._size
        idx = idx - self._rank * local_experts
        elsewhere = (idx < 0) | (idx >= local_experts)
        route = Route(plan, setting.num_sms, len(topk_idx), counts)
        payload = (rows[0], rows[1]) if isinstance(x, tuple) else rows[0]
        return Pending(Received(payload, idx.masked_fill_(elsewhere, -1), weights.masked_fill_(elsewhere, 0), route))

    def redispatch(self, x: Tensor, route: Route, setting: Setting, overlap: bool = False) -> Pending[Tensor]:
        return Pending(self._send(x, route.handle, setting))

    def combine(
        self, x: Tensor, route: Route, setting: Setting, topk_weights: Tensor | None = None, overlap: bool = False
    ) -> Pending[tuple[Tensor, Tensor | None]]:
        rows = self._sum_back(x, route, setting)
        return Pending((rows, None if topk_weights is None else self._sum_back(topk_weights, route, setting)))

    def _plan(self, topk_idx: Tensor) -> tuple[_Plan, list[int]]:
        """Exchange the counts. Reading them is the call's only host sync."""
        size, experts = self._size, self.target.workload.num_experts
        # Ids outside the experts go to a spare column, which is then dropped.
        ids = torch.where((topk_idx < 0) | (topk_idx >= experts), experts, topk_idx)
        per_expert = ids.new_zeros(experts + 1).scatter_add_(0, ids.flatten(), torch.ones_like(ids).flatten())
        in_rank = torch.zeros(len(ids), size + 1, dtype=torch.bool, device=ids.device)
        in_rank = in_rank.scatter_(1, ids // (experts // size), True)[:, :size]
        per_rank = in_rank.sum(0)[:, None]
        mine = torch.cat([per_rank, per_rank.max().expand(size, 1), per_expert[:experts].view(size, -1)], 1)
        theirs = mine
        if size > 1:
            theirs = torch.empty_like(mine)
            dist.all_to_all_single(theirs, mine, group=self.group)
        sent, received, longest, *counts = torch.cat([per_rank, theirs], 1).T.tolist()
        order = torch.argsort(in_rank.T.reshape(-1).to(torch.uint8), descending=True, stable=True)
        tokens = order[: sum(sent)] % max(len(ids), 1)
        return _Plan(tokens, sent, received, max(longest)), [sum(column) for column in counts]

    def _send(self, x: Tensor, plan: _Plan, setting: Setting) -> Tensor:
        rows = _as_bytes(x).index_select(0, plan.tokens)
        return self._exchange(rows, plan.sent, plan.received, plan.longest, setting, x.dtype)

    def _sum_back(self, x: Tensor, route: Route, setting: Setting) -> Tensor:
        plan: _Plan = route.handle
        rows = self._exchange(_as_bytes(x), plan.received, plan.sent, plan.longest, setting, x.dtype)
        total = x.new_zeros(route.num_tokens, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
        # Peer by peer, no token appears twice in one addition, so the sum is reproducible on GPUs too.
        for tokens, part in zip(plan.tokens.split(plan.sent), rows.split(plan.sent), strict=True):
            total.index_add_(0, tokens, part.to(total.dtype))
        return total.to(x.dtype)

    def _exchange(
        self, rows: Tensor, sent: list[int], received: list[int], longest: int, setting: Setting, dtype: torch.dtype
    ) -> Tensor:
        """Send `rows` to the peers. They are bytes, since gloo lacks some float types."""
        result = torch.empty(sum(received), rows.shape[1] // dtype.itemsize, dtype=dtype, device=rows.device)
        out, chunk = _as_bytes(result), setting.nvl_chunk
        if self._size == 1:
            out.copy_(rows)
        elif not 0 < chunk < longest:
            dist.all_to_all_single(out, rows, received, sent, group=self.group)
        else:
            self._exchange_in_chunks(rows.split(sent), out.split(received), longest, setting)
        return result

    def _exchange_in_chunks(
        self, sources: tuple[Tensor, ...], targets: tuple[Tensor, ...], longest: int, setting: Setting
    ) -> None:
        def start(first: int) -> tuple[dist.Work, Tensor, list[Tensor]]:
            window = slice(first, first + setting.nvl_chunk)
            outgoing, places = [part[window] for part in sources], [part[window] for part in targets]
            sent, received = list(map(len, outgoing)), list(map(len, places))
            message = sources[0].new_empty(sum(received), sources[0].shape[1])
            work = dist.all_to_all_single(message, torch.cat(outgoing), received, sent, self.group, async_op=True)
            assert work is not None
            return work, message, places

        messages = map(start, range(0, longest, setting.nvl_chunk))
        in_flight = deque(itertools.islice(messages, max(setting.num_sms // 2, 1)))
        while in_flight:
            work, message, places = in_flight.popleft()
            work.wait()
            for place, part in zip(places, message.split(list(map(len, places))), strict=True):
                place.copy_(part)
            in_flight.extend(itertools.islice(messages, 1))


def _as_bytes(x: Tensor) -> Tensor:
    # Flat first: a tensor with no rows or one column may carry strides that `view` refuses.
    flat = x.contiguous().as_strided((x.numel(),), (1,))
    return flat.view(torch.uint8).view(len(x), x.shape[1] * x.element_size())


BACKEND = AllToAll
