"""Reads the logs of DeepEP V2's test_ep.py and Hybrid-EP's test_hybrid_ep.py, whose runs each time one SM count.

Ranks print in any order, and people join the nodes' logs in any way. So each rank is followed on its own, and its
n-th case of its n-th run is set beside the other ranks'.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple, TypeVar

from epautotune.sweeps.log_lines import PREFIX_CHARS, plain, source_of
from epautotune.sweeps.sweep import Row

# Every repeat is bounded, which keeps reading linear whatever a line holds.
_S, _INT, _NUM = r"\s{0,60}", r"\d{1,9}(?![\d.])", r"\d{1,12}(?:\.\d{1,20})?"
_PATTERNS = {
    "v2": rf"(?:ep:{_S}(?P<rank>{_INT}){_S}/{_S}(?P<world>{_INT}){_S}\|{_S})?"
    rf"(?P<label>(?:(?:expanded|cached|reduced)\s{{1,9}}){{0,2}}(?:dispatch|combine)):{_S}"
    rf"(?P<rdma>{_NUM}){_S}gb/s{_S}\(so\),{_S}(?P<nvl>{_NUM}){_S}gb/s{_S}\(su\),{_S}(?P<us>{_NUM}){_S}[uμ]s"
    rf"(?:,{_S}(?P<bytes>\d{{1,15}}){_S}bytes)?",
    "hybrid": rf"(?P<label>(?:fused )?(?:dispatch|combine)[a-z+ ]{{0,30}}(?:\([a-z\d=, ]{{1,30}}\) ?){{0,3}}):{_S}"
    rf"(?P<gbps>{_NUM}){_S}gb/s(?:{_S}(?P<link>\((?:nvl|ib|rdma)\)))?,{_S}(?:t:|avg_t=){_S}(?P<us>{_NUM}){_S}[uμ]s"
    rf"(?:{_S}\[min={_NUM},{_S}max=(?P<max>{_NUM})\])?",
    "ranks": rf"\branks:{_S}({_INT}){_S}x{_S}({_INT})",
    "experts": rf"\bexperts:{_S}({_INT})/({_INT})",
    "tokens": rf"\btokens:{_S}{_INT}{_S}\(max:{_S}({_INT})\),{_S}hidden:{_S}({_INT})",
    "sms": rf"#sms?{_S}[:=]{_S}({_INT})",
    "case": r"testing with [\w=, ]{0,200}?use_fp8_dispatch=(\w{1,5})",
    "title": rf"=== [a-z ]{{1,30}}\((?:bf16|fp8), ({_INT}) ranks\)",
    "command": r"(?:--num-sms[ =]{1,9}|\bnum_sms_(dispatch|combine)=)[\"']?(\d{1,9}\b)?",  # if it was echoed
}
_KINDS = {kind: re.compile(pattern) for kind, pattern in _PATTERNS.items()}
_CLUE = re.compile(r"gb/s|ranks|experts:|tokens:|#sm|num[-_]sms|use_fp8|ep:")
_V2_START = re.compile(rf"\bep:{_S}\d{{1,9}}/\d{{1,9}}{_S}\|")
_RANK = re.compile(rf"\[rank ({_INT})\] hybridep")
_VARIANTS = ("fused", "expanded", "cached", "reduced", "permute", "unpermute", "kernel")
_MOST_RUNS = 200  # of one phase, workload and SM count; more than can be written
T = TypeVar("T")


class Timing(NamedTuple):
    """One phase of one run."""

    workload: str
    phase: str
    row: Row
    line: int
    cases: int
    partial: bool  # some ranks have no line


class Runs(NamedTuple):
    timings: list[Timing]
    without_sms: list[int]  # line numbers
    unreadable: list[int]


@dataclass(frozen=True)
class _Header:
    """What has been printed about the timings that follow."""

    line: int = 0  # tells one run from the next
    ranks: str = ""
    experts: str = ""
    tokens: str = ""
    dtype: str = ""
    sms: dict[str, int] = field(default_factory=dict)  # V2's under "", and Hybrid-EP's by op

    @property
    def workload(self) -> str:
        return ", ".join(filter(None, [self.ranks, self.tokens, self.experts]))

    def after(self, kind: str, values: tuple[str, ...], line: int) -> "_Header":
        if kind == "ranks":
            return _Header(line, "{} x {} ranks".format(*values))
        if kind == "title":
            return _Header(self.line, f"{values[0]} ranks", sms=self.sms)
        if kind == "experts":
            return replace(self, experts="top-{} of {}".format(*values))
        if kind == "tokens":  # each node prints its first rank's own count, so the most stands for all
            return replace(self, tokens="{} tokens, hidden {}".format(*values))
        if kind == "case":
            return replace(self, dtype="bf16" if values[0] in ("0", "false") else "fp8")
        op, num_sms = ("", *values) if kind == "sms" else values
        return replace(self, line=line, dtype="", sms=self.sms | {op or "": int(num_sms or 0)})


@dataclass
class _RankRun:
    """One rank's cases of one phase in one run."""

    run: tuple[int, int]
    num_bytes: float
    line: int
    rows: list[Row] = field(default_factory=list)


class _Reader:
    def __init__(self, num_sms: int | None) -> None:
        self._num_sms = num_sms
        self._latest, self._headers = _Header(), dict[str, _Header]()  # by the launcher's label
        self._speaker = ""  # the label of the latest header
        self._runs: dict[tuple[str, str, int, int], dict[int, list[_RankRun]]] = {}  # then by rank
        self._hybrid_runs: dict[int, int] = {}  # by rank, as are the next two
        self._dispatched: dict[int, set[str]] = {}
        self._last_rows: dict[tuple[int, str], list[Row]] = {}
        self.without_sms: dict[int, None] = {}
        self.unreadable: dict[int, None] = {}

    def start_file(self, number: int) -> None:
        self._latest, self._headers = _Header(number), {}

    def read(self, number: int, line: str) -> None:
        found = [(kind, match) for kind, pattern in _KINDS.items() for match in pattern.finditer(line)]
        found.sort(key=lambda item: item[1].start())
        if len(_V2_START.findall(line)) > sum(kind == "v2" for kind, _ in found):
            self.unreadable[number] = None
        source = source_of(line[: found[0][1].start()][-PREFIX_CHARS:]) if found else ""
        for kind, match in found:
            # Under a launcher that labels each rank, only a node's first rank has printed a header.
            header = self._headers.get(source, self._latest)
            if kind == "v2":
                self._v2(number, match, header)
            elif kind == "hybrid":
                rank = _RANK.search(line, max(match.start() - PREFIX_CHARS, 0), match.start())
                self._hybrid(number, match, int(rank[1]) if rank else 0)
            elif kind in ("command", "title"):
                self._latest, self._headers = self._latest.after(kind, match.groups(), number), {}
            else:
                # Any other prefix is another program's unfinished line.
                self._speaker = source if kind == "ranks" or source in self._headers else self._speaker
                self._latest = self._headers[self._speaker] = header.after(kind, match.groups(), number)

    def _v2(self, number: int, match: re.Match[str], header: _Header) -> None:
        rates = (float(match[link]) or None for link in ("rdma", "nvl"))
        row = Row(header.sms.get("") or self._num_sms or 0, None, None, float(match["us"]), *rates)
        run = _RankRun((header.line, 0), float(match["bytes"] or 0), number)
        phase, world = _phase(match["label"], header.dtype), int(match["world"] or 0)
        workload = header.workload or f"{world} ranks" * bool(world)
        self._add(workload, phase, world, int(match["rank"] or 0), run, row)

    def _hybrid(self, number: int, match: re.Match[str], rank: int) -> None:
        words, header = re.findall(r"\w+", f"{match['label']} {match['link'] or ''}"), self._latest
        phase = _phase(match["label"], next((word for word in words if word in ("fp8", "bf16")), ""))
        mean_us, time_us = float(match["us"]), float(match["max"] or match["us"])
        gbps = round(float(match["gbps"]) * mean_us / (time_us or 1), 2) or None  # printed for the mean rank's time
        if "nvl" not in words:  # the same call's other link, or another test's line
            rows = self._last_rows.get((rank, phase))
            if {"ib", "rdma"} & set(words) and rows and rows[-1].time_us == time_us:
                rows[-1] = rows[-1]._replace(rdma_gbps=gbps)
            return
        op = "dispatch" if "dispatch" in words else "combine"
        if op == "dispatch":  # no header marks a run, but none has the same dispatch twice
            if phase in self._dispatched.setdefault(rank, set()):
                self._dispatched[rank], self._hybrid_runs[rank] = set(), number
            self._dispatched[rank].add(phase)
        row = Row(header.sms.get(op) or self._num_sms or 0, None, None, time_us, None, gbps)
        run = _RankRun((header.line, self._hybrid_runs.get(rank, 0)), 0, number)
        self._last_rows[rank, phase] = self._add(header.workload, phase, 0, rank, run, row)

    def _add(self, workload: str, phase: str, world: int, rank: int, new: _RankRun, row: Row) -> list[Row]:
        """Add a row to its rank's run, and return that run's rows."""
        if not (row.num_sms and row.time_us):
            (self.without_sms if row.time_us else self.unreadable)[new.line] = None
            return []
        runs = self._runs.setdefault((workload, phase, row.num_sms, world), {}).setdefault(rank, [])
        # Other bytes mean another dtype or shape, whose header was cut from the log.
        same = (r for r in runs if r.run == new.run and math.isclose(r.num_bytes, new.num_bytes, rel_tol=0.25))
        run = next(same, new)
        if run is new and len(runs) < _MOST_RUNS:
            runs.append(new)
        run.rows.append(row)
        return run.rows

    def timings(self) -> Iterator[Timing]:
        for (workload, phase, _, world), by_rank in self._runs.items():
            for ranks in _side_by_side(list(by_rank.values())):
                cases = sorted((max(rows, key=_time) for rows in _side_by_side([r.rows for r in ranks])), key=_time)
                line = min(run.line for run in ranks)
                yield Timing(workload, phase, cases[(len(cases) - 1) // 2], line, len(cases), len(ranks) < world)


def read_runs(texts: list[str], num_sms: int | None = None) -> Runs:
    """Return the slowest rank's time for each phase of each run: of the median case, where a run has several."""
    reader, number = _Reader(num_sms), 0
    for text in texts:
        reader.start_file(number + 1)
        for match in re.finditer("(?m)^.*", text):
            number, line = number + 1, match[0].lower()
            if "[tuning]" not in line and _CLUE.search(line):
                reader.read(number, plain(line))
    timings = sorted(reader.timings(), key=lambda timing: timing.line)
    return Runs(timings, list(reader.without_sms), list(reader.unreadable))


def _phase(label: str, dtype: str) -> str:
    """Name a phase as its file is named, such as cached-dispatch-fp8. Combine is BF16 whatever the dispatch."""
    words = re.findall(r"\w+", label)
    op = ["dispatch", dtype] if "dispatch" in words else ["combine"]
    weightless = "no-probs" * ("probs=false" in label)
    return "-".join(filter(None, [*(word for word in _VARIANTS if word in words), weightless, *op]))


def _time(row: Row) -> float:
    return row.time_us or 0


def _side_by_side(lists: list[list[T]]) -> Iterator[list[T]]:
    """Yield the first items of all lists, then the second ones of those that have any, and so on."""
    for index in count():
        if not (lists := [items for items in lists if index < len(items)]):
            return
        yield [items[index] for items in lists]
