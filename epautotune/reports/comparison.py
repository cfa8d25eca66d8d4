"""A file as plain data for `report --json`, and two such files side by side, called A and B."""

from collections.abc import Iterable
from typing import Any

from epautotune.reports.fabric import find_stragglers
from epautotune.reports.report import Report, Table, duration, listed
from epautotune.results.benchmark import Benchmark, Point, result_of
from epautotune.results.format import Environment, Result, StepPoint, Steps
from epautotune.results.summary import Summary, gain_text, step_duration, summarize, transfer_values
from epautotune.space.settings import OPS
from epautotune.space.target import Workload

_PREFIXES = ("", "baseline_", "default_")


def file_fields(record: Result | Benchmark, path: str, report: Report) -> Summary:
    """List the facts of a file and of its report, with the same keys for each kind. What it does not state is None."""
    result = result_of(record)
    steps = result.steps or Steps()
    baseline = result.reference or (result if result.kept_baseline else None)
    machine = {name: getattr(result.environment, name, "") for name in Environment.model_fields}
    fields = {
        "file": path,
        "kind": "benchmark" if isinstance(record, Benchmark) else "result",
        "created": record.created,
        "imported_from": result.imported_from,
        **{name: getattr(result.workload, name, None) for name in Workload.__annotations__},
        **{name: None if value == "" else value for name, value in machine.items()},
        **summarize(result),
        "baseline_source": result.baseline_source or "default",
        "buffer_bytes": result.buffer_bytes,
        "step_points": [one.model_dump(include=set(StepPoint.model_fields)) for one in steps.points],
        "points": [],
        "verdict": report.verdict,
        "warnings": list(report.warnings),
        "caveats": list(report.caveats),
        "stragglers": [slow._asdict() for slow in find_stragglers(record.ranks, result.on_gpu)],
    }
    for prefix, choice in zip(_PREFIXES, (result, baseline, result.default), strict=True):
        for op in OPS:
            fields[prefix + op] = choice and result.transport.knobs_of(getattr(choice.pair, op))
        fields[f"{prefix}time_us"] = choice and choice.time_us
    if isinstance(record, Benchmark):
        fields |= {**_point(record, record.main_point), "points": [_point(record, one) for one in record.points]}
    return fields


def _point(benchmark: Benchmark, point: Point) -> Summary:
    timings = (point.timing(variant, "transfer") for variant in ("tuned", benchmark.reference, "default"))
    times = {f"{prefix}time_us": one and one.time_us for prefix, one in zip(_PREFIXES, timings, strict=True)}
    return {"num_tokens": point.num_tokens} | times | transfer_values(benchmark.result, point.gain(benchmark.reference))


def compare(a: Summary, b: Summary) -> dict[str, Any]:
    """Return both files' fields and what differs. Times of different workloads are not compared."""

    def differing(keys: Iterable[str]) -> list[str]:
        return [key for key in keys if a[key] != b[key] and None not in (a[key], b[key])]  # unstated is no difference

    workload = differing(("backend", *Workload.__annotations__))
    # Below a nanosecond a time is no measurement, and the ratio may overflow.
    timed = all((one["time_us"] or 0) >= 1e-3 and not one["shared_gpu"] for one in (a, b))
    return {
        "same_settings": all(a[op] == b[op] for op in OPS),
        "workload_differences": workload,
        "environment_differences": differing(Environment.model_fields),
        "variable_differences": _variable_differences(a["variables"], b["variables"]),
        "time_change": b["time_us"] / a["time_us"] - 1 if timed and not workload else None,
        "a": a,
        "b": b,
    }


def _variable_differences(a: dict[str, str] | None, b: dict[str, str] | None) -> dict[str, list[str | None]] | None:
    """Return both values of each variable that differs, with None for unset. Older files did not record any."""
    if a is None or b is None:
        return None
    return {name: [a.get(name), b.get(name)] for name in sorted(a | b) if a.get(name) != b.get(name)}


def describe_comparison(a: Summary, b: Summary) -> Report:
    found, sides = compare(a, b), {"A": a, "B": b}
    keys = [*found["workload_differences"], *found["environment_differences"]]
    others = {key: [a[key], b[key]] for key in keys if key != "variables"} | (found["variable_differences"] or {})
    ours, theirs, tables = _cells(a), _cells(b), []
    for title in ours:
        rows = [[name, ours[title].get(name, ""), theirs[title].get(name, "")] for name in ours[title] | theirs[title]]
        marked = [[*row, "differs" * (title == "Settings" and row[1] != row[2])] for row in rows if any(row[1:])]
        tables.append(Table(title, ["", "A", "B", ""], marked))
    rows = [[name, *("unset" if value is None else str(value) for value in both)] for name, both in others.items()]
    tables.append(Table("What else differs", ["", "A", "B"], rows))
    steps = [f"Step time saved in {name}: {gain_text(one, 'step_gain') or 'not known'}." for name, one in sides.items()]
    drift = "The two were timed in separate runs, so a difference includes the drift between them."
    facts = {name: f"{one['file']} ({one['kind']})" for name, one in sides.items()}
    if unrecorded := listed(name for name, one in sides.items() if one["variables"] is None):
        facts["Variables"] = f"not recorded in {unrecorded}"
    if not keys and a["hidden"] and b["hidden"]:
        facts["Workload and machine"] = "the same, as far as both files state them"
    return Report(
        title=f"Comparison of A, {a['file']}, and B, {b['file']}",
        verdict=" ".join([*steps * bool(a["step_choice"] or b["step_choice"]), _verdict(found), *_against_given(a, b)]),
        warnings=_attributed(a["warnings"], b["warnings"]),
        caveats=[drift] * (found["time_change"] is not None) + _attributed(a["caveats"], b["caveats"]),
        tables=tables,
        facts=facts,
    )


def _cells(one: Summary) -> dict[str, dict[str, str]]:
    """Write one file's column of each table."""
    shared = "num_sms" * (one["dispatch"]["num_sms"] == one["combine"]["num_sms"])
    has_own = any(one[f"baseline_{op}"] != one[f"default_{op}"] for op in OPS)
    return {
        "Step time in each file's own job": {
            "these settings": step_duration(one["step_s"]),
            "baseline": step_duration(one["baseline_step_s"]),
            "gain": gain_text(one, "step_gain"),
            "transfer": f"{one['transfer_share']:.0%}" if one["breakdown"] else "",
            "waiting": f"{one['wait_share']:.0%}" if one["breakdown"] else "",
        },
        "Transfer time, and the gain over each file's own baseline": {
            "these settings": duration(one["time_us"]),
            "baseline": duration(one["baseline_time_us"]),
            "default": duration(one["default_time_us"] if has_own else None),
            "gain": gain_text(one, "gain"),
            **{f"at {point['num_tokens']:,} tokens": duration(point["time_us"]) for point in one["points"]},
        },
        "Settings": {
            "num_sms": str(one["num_sms"]),
            **{f"{op} {name}": str(value) for op in OPS for name, value in one[op].items() if name != shared},
            "baseline num_sms": str(one["baseline_dispatch"]["num_sms"]) if one["baseline_dispatch"] else "",
        },
    }


def _attributed(a: list[str], b: list[str]) -> list[str]:
    return [f"{'B' if line not in a else 'Both' if line in b else 'A'}: {line}" for line in dict.fromkeys(a + b)]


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
