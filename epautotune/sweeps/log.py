"""Turns a log of DeepEP's own tests into one sweep for each phase and workload, and says what it could not place.

V1's tests print a line for each trial, which `_Node` follows. A run of V2's test_ep.py or of test_hybrid_ep.py times
one SM count, which `_Runs` follows. Both give blocks of rows, and `_gather` joins those into sweeps.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice, pairwise, zip_longest
from typing import NamedTuple
from unicodedata import normalize

from epautotune.errors import InputError
from epautotune.files import read_text
from epautotune.sweeps.sweep import Row

LIMIT_MB, LIMIT_SWEEPS = 128, 100
FP8, BF16, COMBINE = "dispatch-fp8", "dispatch-bf16", "combine"
_BF16_OVER_FP8 = 2 / (1 + 4 / 128)  # in bytes sent
_LAG = 4  # trials by which one node's lines may trail another's
_MOST_RUNS = 200  # of one phase, workload and SM count; more than can be written
_PREFIX_CHARS, _PLACES_SHOWN = 200, 5
_VARIANTS = ("fused", "expanded", "cached", "reduced", "permute", "unpermute", "kernel")
_NO_SMS = "timings that do not say how many SMs they are for, left out. Give --num-sms"
_TORN = "not a whole line of timings in any known format, left out"

# Every repeat is bounded, which keeps reading linear whatever a line holds.
_S, _INT, _NUM = r"\s{0,60}", r"\d{1,9}(?![\d.])", r"\d{1,12}(?:\.\d{1,20})?"
_NEXT = r"[\s,:;|]{0,12}"
_TRIAL = re.compile(
    rf"sms{_S}(?P<sms>{_INT})(?={_NEXT}(?:nvl|rdma){_S}chunk)"
    rf"(?:{_NEXT}nvl{_S}chunk{_S}(?P<nvl_chunk>{_INT}|default))?"
    rf"(?:{_NEXT}rdma{_S}chunk{_S}(?P<rdma_chunk>{_INT}))?"
    rf"(?:{_NEXT}(?:transmit:|{_NUM}{_S}\+){_S}(?P<transmit_us>{_NUM}){_S}[uμ]s)?"
    rf"(?:{_NEXT}notify:{_S}{_NUM}{_S}[uμ]s)?(?:{_NEXT}bw:)?"
    rf"(?:{_NEXT}(?P<rdma_gbps>{_NUM}){_S}gb/s{_S}\(rdma\))?"
    rf"(?:{_NEXT}(?P<nvl_gbps>{_NUM}){_S}gb/s{_S}\(nvl\))?"
    rf"(?:{_NEXT}(?:avg_t:|t:)?{_S}(?P<time_us>{_NUM}){_S}[uμ]s)?"
    rf"(?:{_NEXT}t=(?P<time_ms>{_NUM})ms)?"
)
_BEST = re.compile(rf"best{_S}(dispatch|combine){_S}(?:\((\w{{1,12}})\))?{_NEXT}$")
_CONFIG = re.compile(r"\[config\] ?(num_tokens=\d{1,9}(?:, ?\w{1,20}=\d{1,9}){0,9})")
_RUN_LINES = {
    "v2": rf"(?:ep:{_S}(?P<rank>{_INT}){_S}/{_S}(?P<world>{_INT}){_S}\|{_S})?"
    rf"(?P<label>(?:(?:expanded|cached|reduced)\s{{1,9}}){{0,2}}(?:dispatch|combine)):{_S}"
    rf"(?P<rdma>{_NUM}){_S}gb/s{_S}\(so\),{_S}(?P<nvl>{_NUM}){_S}gb/s{_S}\(su\),{_S}(?P<us>{_NUM}){_S}[uμ]s"
    rf"(?:,{_S}(?P<bytes>\d{{1,15}}){_S}bytes)?",
    "hybrid": rf"(?P<label>(?:fused )?(?:dispatch|combine)[a-z+ ]{{0,30}}(?:\([a-z\d=, ]{{1,30}}\) ?){{0,3}}):{_S}"
    rf"(?P<gbps>{_NUM}){_S}gb/s(?:{_S}(?P<link>\((?:nvl|ib|rdma)\)))?,{_S}(?:t:|avg_t=){_S}(?P<us>{_NUM}){_S}[uμ]s"
    rf"(?:{_S}\[min={_NUM},{_S}max=(?P<max>{_NUM})\])?",
    "ranks": rf"\branks:{_S}(?P<ranks>{_INT}{_S}x{_S}{_INT})",
    "experts": rf"\bexperts:{_S}(?P<top_k>{_INT})/(?P<experts>{_INT})",
    # Each node prints its first rank's own count, so the most stands for all.
    "tokens": rf"\btokens:{_S}{_INT}{_S}\(max:{_S}(?P<tokens>{_INT})\),{_S}hidden:{_S}(?P<hidden>{_INT})",
    "sms": rf"#sms?{_S}[:=]{_S}(?P<op>)(?P<sms>{_INT})",
    "case": r"testing with [\w=, ]{0,200}?use_fp8_dispatch=(\w{1,5})",
    "title": rf"=== [a-z ]{{1,30}}\((?:bf16|fp8), (?P<ranks>{_INT}) ranks\)",
    # The last two are in the command, if it was echoed.
    "command": r"(?:--num-sms[ =]{1,9}|\bnum_sms_(?P<op>dispatch|combine)=)[\"']?(?P<sms>\d{1,9}\b)?",
    "size": r"(?:\b(hidden_dim|topk|num_local_experts|num_tokens_per_rank)="
    rf"|--(hidden|num-(?:tokens|topk|experts))[ =]{{1,9}})[\"']?({_INT})",
}
_RUN_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _RUN_LINES.items()}
_RUN_CLUE = re.compile(r"gb/s|ranks|experts|tokens|hidden|topk|#sm|num[-_]sms|use_fp8|ep:")
_V2_START = re.compile(rf"\bep:{_S}\d{{1,9}}/\d{{1,9}}{_S}\|")
_RANK = re.compile(rf"\[rank ({_INT})\] hybridep")
_GAP = re.compile(
    r"\W{0,12}?(\.\.\.|。。|⋮|```|~~~|(\d{1,9} lines )?(snip|omitted|truncated|skipped|cut)\b|中间省略|省略)"
)
_MARKUP = re.compile(r"\x1b\[[\d;]{0,20}[a-z]|[*`\\\x00\u200b\ufeff]|</?(?:b|br|p|code|pre|strong) ?/?>|&gt;")
_CLOCK = re.compile(
    r"\d{2,4}[-/.]\d\d[-/.]\d{2,4}t?|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) {1,2}\d\d?\b"
    r"|\b(?:mon|tue|wed|thu|fri|sat|sun)\b|\b[iwef]\d{4}\b|\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:z|[-+]\d\d:?\d\d)?"
    r"|(?<![\w.])\d+\.\d+s?(?![\w.])|\b\d{10,}\b"
)
_FILE_NAME = re.compile(r".* (?:log|txt|out|md)\b")  # in the prefix that grep gives the lines of several files

Key = tuple[int, int, int]
Notes = defaultdict[str, list[int]]  # the lines that each is about


class Imported(NamedTuple):
    sweeps: dict[str, list[Row]]  # by file stem
    notes: list[str]


def read_log(*paths: str | os.PathLike[str], num_sms: int | None = None) -> Imported:
    """Read files as one log, whose lines count on through them. `num_sms` is for timings that come with no count."""
    texts = [read_text(path, LIMIT_MB).lower().removesuffix("\n") for path in paths]
    notes: Notes = defaultdict(list)
    runs = sorted(_Runs(num_sms, notes).read(texts), key=lambda block: block.line)
    sweeps = _gather([*_read_trials("\n".join(texts), notes), *runs], notes)
    said = [f"{_places(sorted(set(lines)))}: {what}." for what, lines in notes.items()]
    if not sweeps:
        needs = (
            "A sweep needs the timings that DeepEP's test_intranode.py, test_internode.py, test_ep.py or "
            "test_hybrid_ep.py print, such as `[tuning] SMs 24, NVL chunk 4: ...` or `EP: 0/8 | dispatch: ...`."
        )
        raise InputError(" ".join([f"{log_name(paths)}: gives no sweep.", *said, needs]))
    return Imported(sweeps, said)


def log_name(paths: Sequence[str | os.PathLike[str]]) -> str:
    return f"{paths[0]}" + f" and {len(paths) - 1} more, joined" * (len(paths) > 1)


def _places(lines: list[int]) -> str:
    more = f" and {len(lines) - _PLACES_SHOWN} more" if len(lines) > _PLACES_SHOWN else ""
    return f"{'line' if len(lines) == 1 else 'lines'} {', '.join(map(str, lines[:_PLACES_SHOWN]))}{more}"


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer("(?m)^.*", text))  # lazily, so that a large log is not held twice


def _plain(line: str) -> str:
    """Strip a line of colours, Markdown and HTML."""
    return _MARKUP.sub("", normalize("NFKC", line))


@lru_cache(maxsize=1024)
def _label(prefix: str) -> str:
    """Return the launcher's label, which tells nodes apart: a line's prefix without its clock and punctuation."""
    return " ".join(re.findall(r"\w+", _CLOCK.sub(" ", prefix)))


def _key(row: Row) -> Key:
    return row.num_sms, row.nvl_chunk or 0, row.rdma_chunk or 0


def _slower(a: Row, b: Row) -> Row:
    """Return the slower row, by the most exact figure that both have. A call ends when its slowest node does."""
    for figure, slowest in (("time_us", max), ("nvl_gbps", min), ("rdma_gbps", min)):
        if getattr(a, figure) and getattr(b, figure):
            return slowest(a, b, key=lambda row: getattr(row, figure))
    return min(a, b, key=lambda row: row.count(None))


def _bytes(row: Row) -> float:
    """Return the bytes moved, or 0 unless the row has both a time and a bandwidth."""
    return 1e3 * (row.time_us or 0) * (row.nvl_gbps or row.rdma_gbps or 0)


def _moved(a: Row, times: float, b: Row) -> bool:
    """Say whether `a` is known to have moved `times` the bytes of `b`."""
    return _bytes(a) > 0 and math.isclose(_bytes(a), times * _bytes(b), rel_tol=0.01)


@dataclass
class _Block:
    """Rows of one phase that were timed together."""

    line: int
    phase: str | None
    workload: dict[str, str]  # as far as the log states it
    num_bytes: float  # of one call, or 0 if that is not known
    rows: dict[Key, Row] = field(default_factory=dict)
    # The rest is for V1's trials.
    label: str = ""
    kind: tuple[object, ...] = ()  # the file that they came from, and the columns that they fill
    run: int = 0  # the line of their header
    last_line: int = 0
    named: bool = True  # by a Best line of their own
    copies: Counter[Key] = field(default_factory=Counter)
    nodes: int = 1  # the most copies of one trial: nodes that print without a label
    reached: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the highest chunks at each SM count

    @property
    def first(self) -> Row:
        return next(iter(self.rows.values()))

    def add(self, line: int, row: Row) -> None:
        key = _key(row)
        if key not in self.rows:
            self.reached[row.num_sms] = key[1:]
        self.rows[key] = _slower(self.rows.get(key, row), row)
        self.copies[key] += 1
        self.nodes, self.last_line = max(self.nodes, self.copies[key]), line

    def ends_with(self, key: Key) -> bool:
        return key in islice(reversed(self.rows), _LAG)

    def continues_with(self, row: Row) -> bool:
        last = list(islice(reversed(self.rows.values()), 2))
        if (row.nvl_chunk is None, row.rdma_chunk is None) != (last[0].nvl_chunk is None, last[0].rdma_chunk is None):
            return False
        if all(_moved(row, _BF16_OVER_FP8, old) for old in last):
            return False
        return _key(row)[1:] > self.reached.get(row.num_sms, ()) or self.ends_with(_key(row))


@dataclass
class _Sweep:
    first: _Block
    workload: dict[str, str] = field(default_factory=dict)
    num_bytes: float = 0
    rows: dict[Key, Row] = field(default_factory=dict)
    keys_by_label: dict[str, set[Key]] = field(default_factory=dict)
    sm_counts: set[int] = field(default_factory=set)

    def takes(self, block: _Block) -> bool:
        """Say whether it is another node's view of this sweep, another piece, or the same test at other SMs."""
        if (block.phase, block.kind) != (self.first.phase, self.first.kind):
            return False
        if any(self.workload.get(name, value) != value for name, value in block.workload.items()):
            return False
        # Many logs do not state their shape, but the bytes show another. They differ a little from rank to rank.
        if self.num_bytes and block.num_bytes and not math.isclose(self.num_bytes, block.num_bytes, rel_tol=0.1):
            return False
        own_keys = self.keys_by_label.get(block.label)
        if own_keys is None:
            return block.phase is not None or block.line < self.first.last_line
        if block.phase is None or not own_keys.isdisjoint(block.rows):
            return False
        return block.run == self.first.run or self.sm_counts.isdisjoint(block.reached)

    def add(self, block: _Block) -> None:
        self.workload |= block.workload
        self.num_bytes = self.num_bytes or block.num_bytes
        self.keys_by_label.setdefault(block.label, set()).update(block.rows)
        for key, row in block.rows.items():
            self.sm_counts.add(row.num_sms)
            self.rows[key] = _slower(self.rows.get(key, row), row)


def _gather(blocks: list[_Block], notes: Notes) -> dict[str, list[Row]]:
    """Join blocks into sweeps, by file stem."""
    sweeps: dict[str, _Sweep] = {}
    seen, counts = set(), Counter[str]()
    # Named phases go first, so that scraps cannot use up the limit.
    for block in sorted(blocks, key=lambda block: block.phase is None):
        if not block.phase:
            notes["no Best line names the phase of the trials from here, so they are unattributed"].append(block.line)
        elif not block.named:
            notes["trials cut off from their Best line; the order of the test gives their phase"].append(block.line)
        content = block.label, block.phase, *block.rows.values()
        if content in seen:  # pasted twice, or quoted in a reply
            continue
        seen.add(content)
        if not (sweep := next((sweep for sweep in sweeps.values() if sweep.takes(block)), None)):
            if len(sweeps) == LIMIT_SWEEPS:
                notes[f"left out, being beyond the limit of {LIMIT_SWEEPS} sweeps. Split the log"].append(block.line)
                continue
            stem = block.phase or "unattributed"
            counts[stem] += 1
            suffix = f"-{counts[stem]}" * (counts[stem] > 1)
            sweep = sweeps[stem + suffix] = _Sweep(block)
            if suffix and block.phase:
                stated = "".join(f", {name}={value}" for name, value in block.workload.items())
                notes[f"a repeat or another workload, which goes to *{suffix}.csv{stated}"].append(block.line)
        sweep.add(block)
        if block.nodes > 1 or len(sweep.keys_by_label) > 1:
            notes["several nodes timed the same settings; each row has the figures of the slowest"].append(block.line)
    return {stem: [sweep.rows[key] for key in sorted(sweep.rows)] for stem, sweep in sweeps.items()}


class _Node:
    """Cuts the trials of one node, or of several that print without a label, into blocks, and finds their phases.

    Trial lines name no phase. V1's tests tune FP8 dispatch, BF16 dispatch and combine in that order, each in rising
    order of chunk sizes, and end each with a Best line. People cut logs anywhere, so that line may be another phase's.
    """

    def __init__(self, label: str, blocks: list[_Block]) -> None:
        self._label, self._blocks = label, blocks
        self._run, self._workload = 0, dict[str, str]()
        self._open: _Block | None = None
        self._cut: list[_Block] = []  # since the last Best line, each ended by a gap
        self._closed: _Block | None = None  # by the last Best line
        self._bests_due = 0  # from the other nodes of the closed block
        self._after = ""  # the phase of a Best line that nothing has followed yet
        self._open_after = ""  # that of the Best line just before the open block

    def header(self, line: int, config: str) -> None:
        self.gap()
        self._cut, self._closed = [], None
        self._run, self._workload = line, dict(re.findall(r"(\w+)=(\d+)", config))

    def gap(self) -> None:
        if self._open:
            self._cut.append(self._open)
        self._open, self._after, self._bests_due = None, "", 0

    def trial(self, line: int, row: Row) -> None:
        closed, key = self._closed, _key(row)
        if closed and self._bests_due and closed.ends_with(key) and closed.copies[key] < closed.nodes:
            closed.add(line, row)
            return
        if self._open and not self._open.continues_with(row):
            self._open, self._cut = None, []
        if not self._open:
            # Right after a Best line, the trial that the next phase begins with names that phase.
            phase = COMBINE if self._after == BF16 and row.nvl_chunk == 1 else None
            if self._after == FP8 and closed and _key(closed.first) == key:
                phase = BF16
            kind = *_FILE_NAME.findall(self._label), *(value is None for value in row)
            self._open = _Block(line, phase, self._workload, _bytes(row), {}, self._label, kind, self._run, named=False)
            self._blocks.append(self._open)
            self._open_after, self._after = self._after, ""
        self._open.add(line, row)

    def best(self, phase: str, row: Row) -> bool:
        """Take a Best line, and say whether it ended any trials."""
        if self._closed and self._bests_due and self._closed.phase == phase:
            self._bests_due -= 1
            return True
        # No phase comes before FP8 dispatch, so the trials before a gap are its own if they moved the same bytes.
        claimed = [cut for cut in self._cut if phase == FP8 and not cut.phase and _moved(row, 1, cut.first)]
        for cut in claimed:
            cut.phase = FP8
        if block := self._open:
            # BF16 dispatch lies between these two, so uneven steps are the seam of an unmarked cut.
            steps = {b - a for a, b in pairwise(sorted({key[1] for key in block.rows}))}
            spliced = (self._open_after, phase) == (FP8, COMBINE) and len(steps) > 1
            block.phase, block.named = None if spliced else phase, True
        self._closed, self._bests_due = block, block.nodes - 1 if block else 0
        self._open, self._cut, self._after = None, [], phase
        return bool(block or claimed)


def _read_trials(text: str, notes: Notes) -> list[_Block]:
    """Give each tuning line of V1's tests to its node, whatever launchers and Markdown did to it."""
    blocks: list[_Block] = []
    nodes: dict[str, _Node] = {}
    heard: set[_Node] = set()  # since the last gap
    # `grep -n` and `cat -n` put a number where srun puts its label, but theirs never repeats.
    first = islice(filter(_TRIAL.search, (_plain(line) for line in _lines(text) if "chunk" in line)), 400)
    heads = [_label(line[:_PREFIX_CHARS]).partition(" ")[0] for line in first]
    numbered = len(heads) > 4 and all(map(str.isdecimal, heads)) and all(int(a) < int(b) for a, b in pairwise(heads))

    def node(prefix: str) -> _Node:
        label = _label(prefix).partition(" ")[2] if numbered else _label(prefix)
        heard.add(nodes.get(label) or nodes.setdefault(label, _Node(label, blocks)))
        return nodes[label]

    for number, line in enumerate(_lines(text), 1):
        if not ("chunk" in line or "tuning]" in line or "[config" in line):
            while heard and _GAP.match(normalize("NFKC", line[:40])):
                heard.pop().gap()
            continue
        line, end = _plain(line), 0
        if header := _CONFIG.search(line):
            node(line[: header.start()][-_PREFIX_CHARS:]).header(number, header[1])
        for entry in _TRIAL.finditer(line):  # nodes that share a file can share a line
            before, end = line[max(end, entry.start() - _PREFIX_CHARS) : entry.start()], entry.end()
            best, row = _BEST.search(before), _row(entry)
            prefix, tag, _ = before.rpartition("[tuning]")
            speaker = node(prefix if tag else before[: best.start() if best else None])
            if best:
                if not speaker.best(COMBINE if best[1] == COMBINE else "-".join(filter(None, best.groups())), row):
                    notes["a Best line with no trials of its own, left out"].append(number)
            elif not any(row[3:]) or row.num_sms == 0:
                notes[_TORN].append(number)
            elif entry["nvl_chunk"] != "default":  # whose chunk is not printed
                speaker.trial(number, row)
        if "[tuning]" in line[end:]:
            notes[_TORN].append(number)
    return blocks


def _row(entry: re.Match[str]) -> Row:
    sms, nvl_chunk, rdma_chunk, transmit_us, rdma_gbps, nvl_gbps, time_us, time_ms = entry.groups()
    return Row(
        int(sms),
        int(nvl_chunk) if nvl_chunk and nvl_chunk != "default" else None,
        int(rdma_chunk) if rdma_chunk else None,
        float(transmit_us or time_us or 0) or float(time_ms or 0) * 1e3 or None,
        float(rdma_gbps or 0) or None,
        float(nvl_gbps or 0) or None,
    )


@dataclass(frozen=True)
class _Header:
    """What has been printed about the timings that follow."""

    line: int = 0  # tells one run from the next
    workload: dict[str, str] = field(default_factory=dict)
    dtype: str = ""
    sms: dict[str, int] = field(default_factory=dict)  # V2's under "", and Hybrid-EP's by op

    def after(self, kind: str, match: re.Match[str], line: int) -> "_Header":
        if kind == "ranks":  # the first line of V2's header
            return _Header(line, match.groupdict())
        if kind == "case":
            return replace(self, dtype="bf16" if match[1] in ("0", "false") else "fp8")
        if kind in ("sms", "command"):
            return replace(self, line=line, dtype="", sms=self.sms | {match["op"] or "": int(match["sms"] or 0)})
        return replace(self, workload=self.workload | (match.groupdict() or {match[1] or match[2]: match[3]}))


class _RankRun(NamedTuple):
    """One rank's cases of one phase in one run."""

    run: tuple[int, int]
    num_bytes: float
    line: int
    rows: list[Row]


class _Runs:
    """Finds the slowest rank's time for each phase of each run: of the median case, where a run has several.

    Ranks print in any order, and people join the nodes' logs in any way. So each rank is followed on its own, and its
    n-th case of its n-th run is set beside the other ranks'.
    """

    def __init__(self, num_sms: int | None, notes: Notes) -> None:
        self._num_sms, self._notes = num_sms or 0, notes
        self._runs: dict[tuple[tuple[tuple[str, str], ...], str, int, int], dict[int, list[_RankRun]]] = {}
        self._hybrid_runs: dict[int, int] = {}  # by rank, as are the next two
        self._dispatched: dict[int, set[str]] = {}
        self._last_rows: dict[tuple[int, str], list[Row]] = {}

    def read(self, texts: list[str]) -> Iterator[_Block]:
        lines_before = 0
        for text in texts:
            self._read_file(text, lines_before + 1)
            lines_before += text.count("\n") + 1
        for (workload, phase, _, world), by_rank in self._runs.items():
            for side_by_side in zip_longest(*by_rank.values()):
                ranks: list[_RankRun] = list(filter(None, side_by_side))
                slowest = (max(filter(None, rows), key=_time) for rows in zip_longest(*(run.rows for run in ranks)))
                cases, line = sorted(slowest, key=_time), min(run.line for run in ranks)
                if len(ranks) < world:
                    self._notes["some ranks' lines are missing, so the slowest may be among those"].append(line)
                if len(cases) > 1:
                    self._notes["a run timed several cases; its row is their median"].append(line)
                row, num_bytes = cases[(len(cases) - 1) // 2], max(run.num_bytes for run in ranks)
                yield _Block(line, phase, dict(workload), num_bytes or _bytes(row), {_key(row): row})

    def _read_file(self, text: str, first_line: int) -> None:
        latest, headers = _Header(first_line), dict[str, _Header]()  # by label
        speaker = ""  # the label of the latest header
        for number, line in enumerate(_lines(text), first_line):
            if "[tuning]" in line or not _RUN_CLUE.search(line):
                continue
            line = _plain(line)
            found = [(kind, match) for kind, pattern in _RUN_PATTERNS.items() for match in pattern.finditer(line)]
            found.sort(key=lambda item: item[1].start())
            if len(_V2_START.findall(line)) > sum(kind == "v2" for kind, _ in found):
                self._notes[_TORN].append(number)
            label = _label(line[: found[0][1].start()][-_PREFIX_CHARS:]) if found else ""
            for kind, match in found:
                # Under a launcher that labels each rank, only a node's first rank has printed a header.
                header = headers.get(label, latest)
                if kind == "v2":
                    self._v2(number, match, header)
                elif kind == "hybrid":
                    rank = _RANK.search(line, max(match.start() - _PREFIX_CHARS, 0), match.start())
                    self._hybrid(number, match, latest, int(rank[1]) if rank else 0)
                elif kind in ("command", "size", "title"):
                    latest, headers = latest.after(kind, match, number), {}
                else:
                    # Any other prefix is another program's unfinished line.
                    speaker = label if kind == "ranks" or label in headers else speaker
                    latest = headers[speaker] = header.after(kind, match, number)

    def _v2(self, number: int, match: re.Match[str], header: _Header) -> None:
        rates = (float(match[link]) or None for link in ("rdma", "nvl"))
        row = Row(header.sms.get("") or self._num_sms, None, None, float(match["us"]), *rates)
        run = _RankRun((header.line, 0), float(match["bytes"] or 0), number, [])
        phase, world = _phase(match["label"], header.dtype), int(match["world"] or 0)
        workload = header.workload | ({"world": str(world)} if world else {})
        self._add(workload, phase, world, int(match["rank"] or 0), run, row)

    def _hybrid(self, number: int, match: re.Match[str], header: _Header, rank: int) -> None:
        words = re.findall(r"\w+", f"{match['label']} {match['link'] or ''}")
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
        row = Row(header.sms.get(op) or self._num_sms, None, None, time_us, None, gbps)
        run = _RankRun((header.line, self._hybrid_runs.get(rank, 0)), 0, number, [])
        self._last_rows[rank, phase] = self._add(header.workload, phase, 0, rank, run, row)

    def _add(self, workload: dict[str, str], phase: str, world: int, rank: int, new: _RankRun, row: Row) -> list[Row]:
        """Add a row to its rank's run, and return that run's rows."""
        if not (row.num_sms and row.time_us):
            self._notes[_NO_SMS if row.time_us else _TORN].append(new.line)
            return []
        by_rank = self._runs.setdefault((tuple(sorted(workload.items())), phase, row.num_sms, world), {})
        runs = by_rank.setdefault(rank, [])
        # Other bytes mean another dtype or shape, whose header was cut from the log.
        same = (r for r in runs if r.run == new.run and math.isclose(r.num_bytes, new.num_bytes, rel_tol=0.25))
        run = next(same, new)
        if run is new and len(runs) < _MOST_RUNS:
            runs.append(new)
        run.rows.append(row)
        return run.rows


def _phase(label: str, dtype: str) -> str:
    """Name a phase as its file is named, such as cached-dispatch-fp8. Combine is BF16 whatever the dispatch."""
    words = re.findall(r"\w+", label)
    op = ["dispatch", dtype] if "dispatch" in words else ["combine"]
    weightless = "no-probs" * ("probs=false" in label)
    return "-".join(filter(None, [*(word for word in _VARIANTS if word in words), weightless, *op]))


def _time(row: Row) -> float:
    return row.time_us or 0
