"""Moving rows between the ranks of a gloo group, once they have shown that they are in the same call."""

import itertools
import math
import time
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _scenario
from ._call import Call
from ._rules import HANG
from ._stream import Stream

_NOTE_WORDS = 130  # a row count, an expected row count, and V1's 128 experts a rank
_buffers_built = itertools.count()


def ranks_hit(topk_idx, experts, ranks):
    """[tokens, ranks] bool. An id outside 0..experts-1 hits no rank."""
    return (topk_idx[:, :, None] * ranks // experts == torch.arange(ranks)).any(1)


def to_local(topk_idx, experts, group):
    each = experts // group.size()
    local = topk_idx - group.rank() * each
    return local.masked_fill((local < 0) | (local >= each), -1)


def add_up(rows, in_rank, node_size=0):
    """Sum returned rows per token in FP32. With `node_size`, each node's share is rounded first, as on a GPU."""
    peer, token = in_rank.T.nonzero().T
    total = torch.zeros(len(in_rank), rows.size(1), dtype=torch.float32)
    if not node_size:
        return total.index_add_(0, token, rows.float()).to(rows.dtype)
    for node in range(in_rank.size(1) // node_size):
        here = peer // node_size == node
        total += torch.zeros_like(total).index_add_(0, token[here], rows[here].float()).to(rows.dtype)
    return total.to(rows.dtype)


class Wire:
    """Stands where DeepEP has its C++ runtime."""

    def __init__(self, call, group, layout, patience_s=math.inf):
        self.group, self.stream, self._patience_s = group, Stream(), patience_s
        call.accept()
        everyone = [None] * group.size()
        dist.all_gather_object(everyone, (layout, next(_buffers_built)), group)
        call.need(all(theirs == layout for theirs, _ in everyone), "all ranks build the same buffer", HANG)
        self._identity = everyone[0][1]

    def open(self, op, **fields):
        call = Call(op, self.group, self._patience_s, **fields)
        self.stream.uncover()
        return call

    def swap(self, call, received, sent, received_rows=(), sent_rows=()):
        options = dist.distributed_c10d.AllToAllOptions()
        options.timeout = timedelta(seconds=max(call.patience_s, 0.001))
        deadline = time.monotonic() + call.patience_s
        try:
            self.group.alltoall_base(received, sent, list(received_rows), list(sent_rows), options).wait()
        except RuntimeError:
            call.log("violation", op=call.op, kind="timeout", rule="every rank joins the call")
            call.trap("a peer never came", deadline - time.monotonic())  # a kernel cannot tell that its peer is dead
        return received

    def meet(self, call, agreed=(), notes=None):
        """Swap a row of `notes` with each peer. The size is fixed, as gloo aborts when unequal messages meet."""
        sent = torch.zeros(self.group.size(), 2 + _NOTE_WORDS, dtype=torch.int64)
        sent[:, 0] = digest = zlib.crc32(repr((self._identity, call.op, *map(int, agreed))).encode())
        sent[:, 1] = bool(_scenario.planted("faults"))
        if notes is not None:
            sent[:, 2 : 2 + notes.size(1)] = notes
        received = self.swap(call, torch.empty_like(sent), sent)
        call.need((received[:, 0] == digest).all(), "all ranks make the same call with the same settings", HANG)
        return received[:, 2:], bool(received[:, 1].any())

    def exchange(self, call, agreed, order, sizes, columns, expected=None, per_expert=None):
        """Send rows `order` of each column, `sizes[r]` of them to rank r. They arrive by source, in the order sent.

        Returns the columns, the rows from each source, and the sum of what the peers had in `per_expert` for this rank.
        """
        notes = torch.stack([sizes, torch.full_like(sizes, -1) if expected is None else expected], 1)
        notes, faults = self.meet(call, agreed, notes if per_expert is None else torch.cat([notes, per_expert], 1))
        arriving = notes[:, 0]
        matched = expected is None or (arriving.equal(expected) and notes[:, 1].equal(sizes))
        call.need(matched, "all ranks use handles of the same dispatch", HANG)
        call.fields.setdefault("rows", int(arriving.sum()))
        call.accept()
        if faults:  # a peer may have left the call just now, and its next meeting must not receive rows
            self.meet(call)
        given = [column for column in columns if column is not None]
        raw = [column.detach().clone(memory_format=torch.contiguous_format).view(torch.uint8) for column in given]
        sent = torch.cat(raw, 1)[order]
        received = sent.new_empty(int(arriving.sum()), sent.size(1))
        self.swap(call, received, sent, arriving.tolist(), sizes.tolist())
        parts = (
            part.clone(memory_format=torch.contiguous_format) for part in received.split([r.size(1) for r in raw], 1)
        )
        moved = [None if column is None else next(parts).view(column.dtype) for column in columns]
        return moved, arriving, notes[:, 2:].sum(0)

    def scatter(self, call, agreed, in_rank, columns, expected=None, per_expert=None):
        """Send each token's row to the ranks that `in_rank` names."""
        sizes = in_rank.sum(0)
        if expected is None:
            call.fields["ranks_per_token"] = int(sizes.sum()) / max(len(in_rank), 1)
        return self.exchange(call, agreed, in_rank.T.nonzero()[:, 1], sizes, columns, expected, per_expert)
