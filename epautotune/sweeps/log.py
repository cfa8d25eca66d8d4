"""Turns a log of DeepEP's own tests into one sweep for each phase, and says what it could not place."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from epautotune.errors import InputError
from epautotune.files import read_text
from epautotune.sweeps.log_blocks import Block, Key, Source, size_ratio, slower
from epautotune.sweeps.log_lines import events
from epautotune.sweeps.log_runs import Runs, Timing, read_runs
from epautotune.sweeps.sweep import Row

LIMIT_MB, LIMIT_SWEEPS = 128, 100
_PLACES_SHOWN = 5
_FILE_NAME = re.compile(r".* (?:log|txt|out|md)\b")  # in the prefix that grep gives the lines of several files


@dataclass(frozen=True)
class Imported:
    sweeps: dict[str, list[Row]]  # by file stem
    notes: list[str]


@dataclass
class _Sweep:
    first: Block
    rows: dict[Key, Row] = field(default_factory=dict)
    keys_by_source: dict[str, set[Key]] = field(default_factory=dict)
    sm_counts: set[int] = field(default_factory=set)

    def takes(self, block: Block) -> bool:
        """Say whether it is another node's view of this sweep, another piece, or the same test at other SMs."""
        first = self.first
        if (block.phase, _kind(block)) != (first.phase, _kind(first)):
            return False
        if block.workload and first.workload and block.workload != first.workload:
            return False
        own_keys = self.keys_by_source.get(block.source)
        if own_keys is None:
            return block.phase is not None or block.first_line < first.last_line
        if block.phase is None or not own_keys.isdisjoint(block.rows):
            return False
        same_size = math.isclose(size_ratio(first.first, block.first) or 1, 1, rel_tol=0.1)
        return same_size and (block.run == first.run or self.sm_counts.isdisjoint(block.reached))

    def add(self, block: Block) -> None:
        self.keys_by_source.setdefault(block.source, set()).update(block.rows)
        self.sm_counts.update(key[0] for key in block.rows)
        for key, row in block.rows.items():
            self.rows[key] = slower(self.rows.get(key, row), row)


def _kind(block: Block) -> tuple[object, ...]:
    """Return what the blocks of one sweep share: the file they came from, and the columns they fill."""
    name = _FILE_NAME.match(block.source)
    return name and name[0], *(value is None for value in block.first)


def read_log(*paths: str | os.PathLike[str], num_sms: int | None = None) -> Imported:
    """Read files as one log, whose lines count on through them. `num_sms` is for timings that come with no count."""
    texts = [read_text(path, LIMIT_MB).removesuffix("\n") for path in paths]
    blocks, lone_bests, unreadable = _read_blocks("\n".join(texts))
    runs = read_runs(texts, num_sms)
    if not (blocks or runs.timings):
        raise InputError(f"{log_name(paths)}: {_why_empty(runs, sorted(lone_bests + unreadable + runs.unreadable))}")
    imported = _tuned_sweeps(blocks, lone_bests, unreadable)
    _add_runs(imported, runs)
    return imported


def log_name(paths: Sequence[str | os.PathLike[str]]) -> str:
    return f"{paths[0]}" + f" and {len(paths) - 1} more, joined" * (len(paths) > 1)


def _why_empty(runs: Runs, odd_lines: list[int]) -> str:
    if runs.without_sms:
        return f"does not say how many SMs its timings are for ({_places(runs.without_sms)}). Give --num-sms."
    found = f"only Best lines or unreadable ones ({_places(odd_lines)})" if odd_lines else "no trial lines"
    return (
        f"has {found}. A sweep needs the timings that DeepEP's test_intranode.py, test_internode.py, test_ep.py or "
        "test_hybrid_ep.py print, such as `[tuning] SMs 24, NVL chunk 4: ...` or `EP: 0/8 | dispatch: ...`."
    )


def _add_runs(imported: Imported, runs: Runs) -> None:
    """Add one set of sweeps for each workload, and a further one for each repeat of an SM count."""
    sets: dict[tuple[str, int], dict[str, list[Timing]]] = {}
    repeats: dict[tuple[str, str, int], list[Row]] = {}
    for timing in runs.timings:
        earlier = repeats.setdefault((timing.workload, timing.phase, timing.row.num_sms), [])
        if timing.row not in earlier and len(earlier) <= LIMIT_SWEEPS:  # else pasted twice
            sets.setdefault((timing.workload, len(earlier)), {}).setdefault(timing.phase, []).append(timing)
            earlier.append(timing.row)
    notes, taken = imported.notes, len(imported.sweeps)
    suffixes = (f"-{n}" * (n > 1) for n in count(1))
    for (workload, repeat), phases in sets.items():
        first_line = min(timings[0].line for timings in phases.values())
        if len(imported.sweeps) + len(phases) > LIMIT_SWEEPS:
            notes.append(f"from line {first_line}: runs beyond the limit of {LIMIT_SWEEPS} sweeps are left out.")
            break
        suffix = next(end for end in suffixes if not any(phase + end in imported.sweeps for phase in phases))
        for phase, timings in phases.items():
            imported.sweeps[phase + suffix] = sorted((timing.row for timing in timings), key=lambda row: row.num_sms)
        if len(sets) > 1 or taken:
            what = ", ".join(filter(None, [workload, "an SM count timed again" * bool(repeat)]))
            notes.append(f"{next(iter(phases))}{suffix}.csv and its like: from line {first_line}{what and ', '}{what}.")
    if partial := [timing.line for timing in runs.timings if timing.partial]:
        notes.append(f"{_places(partial)}: some ranks' lines are missing, so the slowest may be among those.")
    if any(timing.cases > 1 for timing in runs.timings):
        notes.append("a run timed several cases; each row is their median, by the slowest rank of each.")
    if runs.without_sms:
        notes.append(f"{_places(runs.without_sms)}: timings with no SM count, left out. Give --num-sms.")
    if runs.unreadable:
        notes.append(f"{_places(runs.unreadable)}: not a whole line of timings, left out.")


def _tuned_sweeps(blocks: list[Block], lone_bests: list[int], unreadable: list[int]) -> Imported:
    """Turn the trials of V1's tests into sweeps."""
    sweeps, left_out = _gather(blocks)
    unknown = [block for block in blocks if not block.phase]
    deduced = [block for block in blocks if block.phase and not block.named]
    findings = {
        "no Best line names the phase of these trials, so they go to unattributed*.csv": unknown,
        "cut off from their Best line; their phase follows from the order of DeepEP's test": deduced,
        f"left out, being beyond the limit of {LIMIT_SWEEPS} sweeps. Split the log": left_out,
    }
    notes = [f"{_places([block.lines for block in which])}: {what}." for what, which in findings.items() if which]
    if lone_bests:
        notes.append(f"{_places(lone_bests)}: a Best line with no trials of its own, left out.")
    if unreadable:
        notes.append(f"{_places(unreadable)}: not a whole tuning line in any known format, left out.")
    if any(block.nodes > 1 for block in blocks) or any(len(sweep.keys_by_source) > 1 for sweep in sweeps):
        notes.append("several nodes timed the same settings; each row has the figures of the slowest.")
    named: dict[str, list[Row]] = {}
    counts = Counter[str]()
    for sweep in sweeps:
        stem = sweep.first.phase or "unattributed"
        counts[stem] += 1
        named[stem if counts[stem] == 1 else f"{stem}-{counts[stem]}"] = [sweep.rows[key] for key in sorted(sweep.rows)]
    return Imported(named, notes)


def _read_blocks(text: str) -> tuple[list[Block], list[int], list[int]]:
    """Return the blocks, the lines of Best lines that ended none, and the lines that could not be read."""
    blocks: list[Block] = []
    lone_bests, unreadable = [], []
    sources: dict[str, Source] = {}
    heard: set[Source] = set()  # since the last gap
    for event in events(text):
        if event.kind == "unreadable":
            unreadable.append(event.line)
        elif event.kind == "gap":
            while heard:
                heard.pop().gap()
        else:
            source = sources.get(event.source) or sources.setdefault(event.source, Source(event.source, blocks))
            heard.add(source)
            if event.row is None:
                source.header(event.text)
            elif event.kind == "trial":
                source.trial(event.line, event.row)
            elif event.kind == "default":
                source.default(event.row)
            elif not source.best(event):
                lone_bests.append(event.line)
    return blocks, lone_bests, unreadable


def _gather(blocks: list[Block]) -> tuple[list[_Sweep], list[Block]]:
    """Return the sweeps, and the blocks beyond the limit."""
    sweeps: list[_Sweep] = []
    seen = set()
    # Named phases go first, so that scraps cannot use up the limit.
    ordered = sorted(blocks, key=lambda block: block.phase is None)
    for index, block in enumerate(ordered):
        content = block.source, block.phase, *block.rows.values()
        if content in seen:  # pasted twice, or quoted in a reply
            continue
        seen.add(content)
        sweep = next((sweep for sweep in sweeps if sweep.takes(block)), None)
        if sweep is None:
            if len(sweeps) == LIMIT_SWEEPS:
                return sweeps, ordered[index:]
            sweeps.append(sweep := _Sweep(block))
        sweep.add(block)
    return sweeps, []


def _places(places: list[int] | list[str]) -> str:
    more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
    word = "line" if len(places) == 1 and "-" not in str(places[0]) else "lines"
    return f"{word} {', '.join(map(str, places[:_PLACES_SHOWN]))}{more}"
