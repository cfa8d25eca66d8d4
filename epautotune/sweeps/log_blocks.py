"""Cuts a log's trials into unbroken runs, and finds the phase of each.

Trial lines name no phase. DeepEP's tests tune FP8 dispatch, BF16 dispatch and combine in that order, each in rising
order of chunk sizes, and end each with a Best line. People cut logs anywhere, so that line may be another phase's.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice, pairwise

from epautotune.sweeps.log_lines import BF16, COMBINE, FP8, Event
from epautotune.sweeps.sweep import Row

Key = tuple[int, int, int]
_LAG = 4  # trials by which one node's lines may trail another's
_BF16_OVER_FP8 = 2 / (1 + 4 / 128)  # in bytes sent


def key_of(row: Row) -> Key:
    return row.num_sms, row.nvl_chunk or 0, row.rdma_chunk or 0


def slower(a: Row, b: Row) -> Row:
    """Return the slower row, by the most exact figure that both have. A call ends when its slowest node does."""
    for figure, slowest in (("time_us", max), ("nvl_gbps", min), ("rdma_gbps", min)):
        if getattr(a, figure) and getattr(b, figure):
            return slowest(a, b, key=lambda row: getattr(row, figure))
    return min(a, b, key=lambda row: row.count(None))


def size_ratio(a: Row, b: Row) -> float | None:
    """Return how many times a's bytes b moved, where both give a time and a bandwidth."""
    a_size, b_size = ((row.time_us or 0) * (row.nvl_gbps or row.rdma_gbps or 0) for row in (a, b))
    return b_size / a_size if a_size and b_size else None


@dataclass
class Block:
    source: str
    run: int  # headers that the source had printed
    workload: str
    first_line: int
    last_line: int
    phase: str | None = None
    named: bool = False  # by a Best line of its own
    rows: dict[Key, Row] = field(default_factory=dict)
    copies: Counter[Key] = field(default_factory=Counter)
    nodes: int = 1  # the most copies of one trial: nodes that print without a label
    reached: dict[int, tuple[float, ...]] = field(default_factory=dict)  # the highest chunks at each SM count

    @property
    def first(self) -> Row:
        return next(iter(self.rows.values()))

    @property
    def lines(self) -> str:
        return f"{self.first_line}-{self.last_line}" if self.last_line > self.first_line else str(self.first_line)

    def add(self, line: int, row: Row) -> None:
        key = key_of(row)
        if key in self.rows:
            self.rows[key] = slower(self.rows[key], row)
        else:
            self.rows[key] = row
            self.reached[row.num_sms] = key[1:]
        self.copies[key] += 1
        self.nodes = max(self.nodes, self.copies[key])
        self.last_line = line

    def ends_with(self, key: Key) -> bool:
        return key in self.rows and key in islice(reversed(self.rows), _LAG)

    def continues_with(self, row: Row) -> bool:
        key = key_of(row)
        last = list(islice(reversed(self.rows.values()), 2))
        if (row.nvl_chunk is None, row.rdma_chunk is None) != (last[0].nvl_chunk is None, last[0].rdma_chunk is None):
            return False
        if all(math.isclose(size_ratio(old, row) or 0, _BF16_OVER_FP8, rel_tol=0.01) for old in last):
            return False
        reached = self.reached.get(row.num_sms, ())
        return key[1:] > reached or (reached != (math.inf,) and self.ends_with(key))

    def has_even_steps(self) -> bool:
        return len({b - a for a, b in pairwise(sorted({key[1] for key in self.rows}))}) <= 1


class Source:
    """Follows the lines of one node, or of several that print without a label."""

    def __init__(self, name: str, blocks: list[Block]) -> None:
        self._name = name
        self._blocks = blocks
        self._run, self._workload = 0, ""
        self._open: Block | None = None
        self._cut: list[Block] = []  # since the last Best line, each ended by a gap
        self._closed: Block | None = None  # by the last Best line
        self._bests_due = 0  # from the other nodes of the closed block
        self._after = ""  # the phase of a Best line that nothing has followed yet
        self._open_after = ""  # that of the Best line just before the open block

    def header(self, workload: str) -> None:
        self.gap()
        self._cut, self._closed = [], None
        self._run, self._workload = self._run + 1, workload

    def gap(self) -> None:
        if self._open:
            self._cut.append(self._open)
        self._open, self._after, self._bests_due = None, "", 0

    def default(self, row: Row) -> None:
        """End the rise of chunks: DeepEP's default is timed last, and its chunk is not printed."""
        if self._open:
            self._open.reached[row.num_sms] = (math.inf,)

    def trial(self, line: int, row: Row) -> None:
        closed, key = self._closed, key_of(row)
        if closed and self._bests_due and closed.ends_with(key) and closed.copies[key] < closed.nodes:
            closed.add(line, row)
            return
        if self._open and not self._open.continues_with(row):
            self._open, self._cut = None, []
        if not self._open:
            self._open = Block(self._name, self._run, self._workload, line, line, self._next_phase(row))
            self._blocks.append(self._open)
            self._open_after, self._after = self._after, ""
        self._open.add(line, row)

    def best(self, event: Event) -> bool:
        """Take a Best line, and say whether it ended any trials."""
        if self._closed and self._bests_due and self._closed.phase == event.text:
            self._bests_due -= 1
            return True
        block, used = self._open, bool(self._open)
        if event.text == FP8:
            used |= self._claim_cut(event)
        if block:
            # BF16 dispatch lies between these two, so uneven steps are the seam of an unmarked cut.
            spliced = (self._open_after, event.text) == (FP8, COMBINE) and not block.has_even_steps()
            block.phase, block.named = (None, False) if spliced else (event.text, True)
        self._closed, self._bests_due = block, block.nodes - 1 if block else 0
        self._open, self._cut, self._after = None, [], event.text
        return used

    def _next_phase(self, row: Row) -> str | None:
        """Return the phase that begins right after a Best line, if this is the trial that it begins with."""
        if self._after == FP8 and self._closed and key_of(self._closed.first) == key_of(row):
            return BF16
        return COMBINE if self._after == BF16 and row.nvl_chunk == 1 else None

    def _claim_cut(self, best: Event) -> bool:
        """Give FP8 dispatch the trials before a gap that moved the same bytes: no phase comes before it."""
        claimed = [
            block
            for block in self._cut
            if not block.phase and best.row and math.isclose(size_ratio(block.first, best.row) or 0, 1, rel_tol=0.01)
        ]
        for block in claimed:
            block.phase = FP8
        return bool(claimed)
