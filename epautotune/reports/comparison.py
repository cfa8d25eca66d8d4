"""Two files side by side, called A and B. Works on what `summarize` returns."""

from collections.abc import Sequence
from typing import Any

from epautotune.reports.report import Report, Table, duration, listed
from epautotune.reports.summary import ENVIRONMENT_KEYS, WORKLOAD_KEYS
from epautotune.results.steps import step_duration
from epautotune.space.settings import OPS

Summary = dict[str, Any]
_HEADER = ["", "A", "B"]


def compare(a: Summary, b: Summary) -> dict[str, Any]:
    """Return both summaries and what differs. Times of different workloads are not compared."""
    workload = _differing(a, b, WORKLOAD_KEYS)
    comparable = not workload and not (a["shared_gpu"] or b["shared_gpu"])
    return {
        "same_settings": all(a[op] == b[op] for op in OPS),
        "workload_differences": workload,
        "environment_differences": _differing(a, b, ENVIRONMENT_KEYS),
        "time_change": _change(a, b) if comparable else None,
        "a": a,
        "b": b,
    }


def _differing(a: Summary, b: Summary, keys: Sequence[str]) -> list[str]:
    """What either side leaves unstated is no difference."""
    return [key for key in keys if a[key] != b[key] and None not in (a[key], b[key])]


def _change(a: Summary, b: Summary) -> float | None:
    # Below a nanosecond a time is no measurement, and the ratio may overflow.
    return b["time_us"] / a["time_us"] - 1 if min(a["time_us"] or 0, b["time_us"] or 0) >= 1e-3 else None


def describe_comparison(a: Summary, b: Summary) -> Report:
    found, sides = compare(a, b), {"A": a, "B": b}
    differences = [*found["workload_differences"], *found["environment_differences"]]
    tables = [
        Table("Step time and gain", _HEADER, _steps(a, b), "Each file's steps are those of its own job."),
        Table("Transfer time and gain", _HEADER, _times(a, b), "Each gain is over that file's own baseline."),
        Table("Settings", [*_HEADER, ""], _settings(a, b)).without_empty_columns(),
        Table("Transfer time by tokens", ["tokens", "A", "B"], _points(a, b), text_columns=0),
        Table("What else differs", _HEADER, [[key, str(a[key]), str(b[key])] for key in differences], text_columns=3),
    ]
    caveats = ["The two were timed in separate runs, so a difference includes the drift between them."]
    facts = {name: f"{one['file']} ({one['kind']})" for name, one in sides.items()}
    if not differences and a["hidden"] and b["hidden"]:
        facts["Workload and machine"] = "the same, as far as both files state them"
    return Report(
        title=f"Comparison of A, {a['file']}, and B, {b['file']}",
        verdict=" ".join([*_step_verdicts(sides), _verdict(found), *_against_given(a, b)]),
        warnings=_attributed(a, b, "warnings"),
        caveats=[*(caveats if found["time_change"] is not None else []), *_attributed(a, b, "caveats")],
        tables=[table for table in tables if table.rows],
        facts=facts,
    )


def _attributed(a: Summary, b: Summary, key: str) -> list[str]:
    own = [
        f"{name}: {line}"
        for name, one, other in (("A", a, b), ("B", b, a))
        for line in one[key]
        if line not in other[key]
    ]
    return [*(f"Both: {line}" for line in a[key] if line in b[key]), *own]


def _step_gain(one: Summary) -> str:
    if one["step_gain_low"] is not None:
        return f"{one['step_gain']:.1%} ({one['step_gain_low']:.1%} to {one['step_gain_high']:.1%})"
    return {None: "not compared", "final": "no gain", "stopped": "stopped"}.get(one["step_choice"], "not yet compared")


def _step_verdicts(sides: dict[str, Summary]) -> list[str]:
    if not any(one["step_choice"] for one in sides.values()):
        return []
    return [f"Step time saved in {name}: {_step_gain(one)}." for name, one in sides.items()]


def _steps(a: Summary, b: Summary) -> list[list[str]]:
    keys = {"these settings": "step_s", "baseline": "baseline_step_s"}
    rows = [[name, step_duration(a[key]), step_duration(b[key])] for name, key in keys.items()]
    shares = [f"{one['transfer_share']:.0%}" if one["transfer_share"] else "" for one in (a, b)]
    rows += [["gain", _step_gain(a), _step_gain(b)], ["DeepEP's share (an estimate)", *shares]]
    return [row for row in rows if any(row[1:])] if a["step_s"] or b["step_s"] else []


def _verdict(found: dict[str, Any]) -> str:
    settings, change = f"The settings {'are the same' if found['same_settings'] else 'differ'}.", found["time_change"]
    if keys := found["workload_differences"]:
        return f"{settings} The times cannot be compared, as the workloads differ in {listed(keys)}."
    if change is None:
        return f"{settings} The times cannot be compared, as a file has none that count."
    if abs(change) < 0.0005:
        return f"{settings} B takes the same transfer time as A."
    return f"{settings} B takes {abs(change):.1%} {'less' if change < 0 else 'more'} transfer time than A."


def _against_given(a: Summary, b: Summary) -> list[str]:
    """Say whether one file's gain is over the other's settings, where those come with no timings."""
    (name, given), (other, timed) = (("A", a), ("B", b)) if a["imported_from"] else (("B", b), ("A", a))
    if not (given["imported_from"] and timed["baseline_dispatch"]) or all(a[op] == b[op] for op in OPS):
        return []
    if all(given[op] == timed[f"baseline_{op}"] for op in OPS):
        return [f"{name}'s settings are {other}'s baseline, so {other} was measured against them."]
    return [f"{other} was not measured against {name}'s settings. For that, name {name} in [deepep] baseline."]


def _gain(one: Summary) -> str:
    if one["gain"] is None:
        return "baseline kept" if one["kept_baseline"] else ""
    return f"{one['gain']:.1%} ({one['gain_low']:.1%} to {one['gain_high']:.1%})"


def _times(a: Summary, b: Summary) -> list[list[str]]:
    keys = {"these settings": "time_us", "baseline": "baseline_time_us"}
    if any(one[f"baseline_{op}"] != one[f"default_{op}"] for one in (a, b) for op in OPS):
        keys["default"] = "default_time_us"
    rows = [[name, duration(a[key]), duration(b[key])] for name, key in keys.items()]
    return [row for row in [*rows, ["gain", _gain(a), _gain(b)]] if any(row[1:])]


def _settings(a: Summary, b: Summary) -> list[list[str]]:
    def cells(one: Summary) -> dict[str, int]:
        shared = "num_sms" * (one["dispatch"]["num_sms"] == one["combine"]["num_sms"])
        knobs = {f"{op} {name}": value for op in OPS for name, value in one[op].items() if name != shared}
        baseline = {"baseline num_sms": one["baseline_dispatch"]["num_sms"]} if one["baseline_dispatch"] else {}
        return {"num_sms": one["num_sms"], **knobs, **baseline}

    ours, theirs = cells(a), cells(b)
    texts = {name: [str(side.get(name, "")) for side in (ours, theirs)] for name in ours | theirs}
    return [[name, first, second, "differs" * (first != second)] for name, (first, second) in texts.items()]


def _points(a: Summary, b: Summary) -> list[list[str]]:
    if not (a["points"] and b["points"]):
        return []
    sides = [{point["num_tokens"]: point["time_us"] for point in one["points"]} for one in (a, b)]
    return [[f"{tokens:,}", *(duration(side.get(tokens)) for side in sides)] for tokens in sorted(sides[0] | sides[1])]
