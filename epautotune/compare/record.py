"""The file that `compare` writes after every launch, and what a report says of it."""

import re
import shlex
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from epautotune.compare.race import step_time
from epautotune.reports.page import Mark, Sections, Series, time_figure
from epautotune.reports.report import MAX_TEXT, Report, Table, counted
from epautotune.results.format import FORMAT, Duration, Record, Share, Whole
from epautotune.results.summary import step_duration

PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # ${NAME} is for the command's own shell
Status = Literal["ok", "stopped early", "crashed", "out of memory", "hung", "too short"]
Values = dict[str, str]


class Launch(Record):
    number: Whole
    values: Values
    status: Status
    cause: str | None = None  # of a failure
    log: str = ""
    steps_s: list[Annotated[Duration, Field(gt=0)]] = Field(default_factory=list)  # the good ones
    ranks: Whole = 0
    wall_s: Duration = 0
    wait_s: Duration = 0  # the longest for a step, start-up included


class Leader(Record):
    """A combination that was repeated, and its gain over the baseline in those rounds."""

    values: Values
    gain: Share
    low: Share
    high: Share


class Launches(Record):
    format: int = FORMAT
    kind: Literal["launches"] = "launches"
    command: list[str]
    vary: dict[str, list[str]]
    steps: Whole
    baseline: Values
    winner: Values | None = None  # None until the comparison is over
    step_gain: Share | None = None
    step_gain_low: Share | None = None
    step_gain_high: Share | None = None
    leaders: list[Leader] = Field(default_factory=list)
    launches: list[Launch] = Field(default_factory=list)

    def words(self, values: Values, number: int) -> list[str]:
        """Return a launch's command. A word that is only an empty value is left out, so that a flag can be varied."""
        known = values | {"launch": str(number)}
        filled = [PLACEHOLDER.sub(lambda found: known.get(found[1], found[0]), word) for word in self.command]
        return [word for word, before in zip(filled, self.command, strict=True) if word or not before]

    def cost(self, seconds: float) -> str:
        ranks = max((one.ranks for one in self.launches), default=0)
        time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
        return f"{time} and {seconds * ranks / 3600:,.2f} GPU-hours"


def label(values: Values) -> str:
    return " ".join(f"{name}={_quoted(value)}" for name, value in values.items())


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}" for byte in word.encode())
    return f"$'{''.join(escaped)}'"


def _command_line(record: Launches, values: Values) -> str:
    """Quote a command for the shell, in lines that a report shows whole. `{launch}` becomes an unused number."""
    words = record.words(values, 1 + max((one.number for one in record.launches), default=0))
    lines = [""]
    for word in [label(values), *map(_quoted, words)]:
        if len(lines[-1]) + len(word) > MAX_TEXT - 4:
            lines.append("")
        lines[-1] += f"{word} "
    return "\\\n".join(lines).strip()


def _verdict(record: Launches) -> str:
    if record.winner is None:
        return "Not finished. Run the same command again to resume."
    if record.winner == record.baseline or None in (record.step_gain, record.step_gain_low, record.step_gain_high):
        return "No gain: nothing beat the baseline by more than the noise between launches."
    return (
        f"{label(record.winner)} wins. Steps take {record.step_gain:.1%} less time "
        f"({record.step_gain_low:.1%} to {record.step_gain_high:.1%}) than with the baseline."
    )


def describe_launches(record: Launches) -> Report:
    groups: dict[str, list[Launch]] = {}
    for one in record.launches:
        groups.setdefault(label(one.values), []).append(one)
    gains = {label(one.values): f"{one.gain:.1%} ({one.low:.1%} to {one.high:.1%})" for one in record.leaders}
    rows = []
    for name, own in groups.items():
        last, times_s = own[-1], [step_time(one.steps_s) for one in own if one.steps_s]
        step_s = fmean(times_s) if last.steps_s else None
        roles = {"winner": last.values == record.winner, "baseline": last.values == record.baseline}
        notes = [note for note, holds in (roles | {last.status: last.status != "ok"}).items() if holds]
        cells = [*(last.values.get(key, "") or '""' for key in record.vary), ", ".join(notes), str(len(own))]
        rows.append((step_s or float("inf"), [*cells, step_duration(step_s), gains.get(name, "")]))
    header = [*record.vary, "", "launches", "step", "gain"]
    caption = "A gain is the share of the baseline's step that was saved in the repeats. Only the leaders are repeated."
    return Report(
        title=f"Comparison of {counted(len(groups), 'combination')}, each in launches of its own",
        verdict=_verdict(record),
        warnings=[failure(one) for one in record.launches if one.cause],
        tables=[Table("Combinations", header, [row for _, row in sorted(rows)], caption, len(record.vary) + 1)],
        facts={
            "Baseline": label(record.baseline),
            "Cost": f"{record.cost(sum(one.wall_s for one in record.launches))}, at one GPU a rank",
        },
        paste={} if record.winner is None else {"The winning command": _command_line(record, record.winner)},
    )


def failure(one: Launch) -> str:
    return f"Launch {one.number}, {label(one.values)}: {one.status}: {one.cause}. Its log is {one.log}"


def launch_figures(record: Launches) -> Sections:
    marks: dict[str, list[Mark]] = {"other": [], "baseline": [], "winner": []}
    for one in record.launches:
        role = "baseline" if one.values == record.baseline else "winner" if one.values == record.winner else "other"
        if one.steps_s:
            marks[role].append(Mark(one.number, 1e6 * step_time(one.steps_s), label=label(one.values)))
    styles = "curve", "baseline", "tuned"
    series = [Series(role, style, marks[role], joined=False) for role, style in zip(marks, styles, strict=True)]
    caption = "The axis does not start at zero."
    return {"Launches": [time_figure("Step time of each launch", series, "launch", caption, from_zero=False)]}
