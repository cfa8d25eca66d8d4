"""A result or a benchmark as plain data with the same keys, for `report --json` and for comparing two."""

from typing import Any

from epautotune.reports.benchmark import describe_benchmark
from epautotune.reports.fabric import find_stragglers
from epautotune.reports.report import Report
from epautotune.reports.result import describe_result, on_gpu
from epautotune.results.benchmark import Benchmark, Point, Variant
from epautotune.results.format import Choice, Environment, Gain, Result, StepPoint
from epautotune.results.steps import step_values
from epautotune.space.settings import OPS
from epautotune.space.target import Workload

WORKLOAD_KEYS = ("backend", *Workload.__annotations__)
ENVIRONMENT_KEYS = tuple(Environment.model_fields)


def result_of(record: Result | Benchmark) -> Result:
    return record.result if isinstance(record, Benchmark) else record


def describe(record: Result | Benchmark, path: str) -> Report:
    return describe_benchmark(record) if isinstance(record, Benchmark) else describe_result(record, path)


def summarize(record: Result | Benchmark, path: str, report: Report) -> dict[str, Any]:
    """List the facts of a file and of its report. What it does not state is None."""
    result = result_of(record)
    points = result.steps.points if result.steps else []
    stragglers = find_stragglers(record.ranks, on_gpu(result))
    return {
        "file": path,
        "kind": "benchmark" if isinstance(record, Benchmark) else "result",
        "created": record.created,
        "source": result.source,
        "imported_from": result.imported_from,
        "backend": result.backend,
        **{name: getattr(result.workload, name, None) for name in Workload.__annotations__},
        **{name: _stated(getattr(result.environment, name, None)) for name in ENVIRONMENT_KEYS},
        "num_sms": result.pair.num_sms,
        **_knobs(result, result),
        **_knobs(result, result.reference or (result if result.kept_baseline else None), "baseline_"),
        **_knobs(result, result.default, "default_"),
        "baseline_source": result.baseline_source or "default",
        "kept_baseline": result.kept_baseline,
        "buffer_bytes": result.buffer_bytes,
        **step_values(result.steps, bool(result.finalists)),
        "step_points": [point.model_dump(include=set(StepPoint.model_fields)) for point in points],
        **(_benchmark_times(record) if isinstance(record, Benchmark) else _result_times(record)),
        "verdict": report.verdict,
        "warnings": list(report.warnings),
        "caveats": list(report.caveats),
        "stragglers": [
            {"host": slow.host, "ranks": list(slow.ranks), "time_us": slow.time_us, "others_us": slow.others_us}
            for slow in stragglers
        ],
    }


def _stated(value: object) -> object:
    return None if value == "" else value


def _knobs(result: Result, choice: Choice | None, prefix: str = "") -> dict[str, Any]:
    knobs = [result.transport.knobs_of(setting) for setting in choice.pair] if choice else [None, None]
    return {prefix + op: values for op, values in zip(OPS, knobs, strict=True)}


def _times(
    own_us: float | None, baseline_us: float | None, default_us: float | None, gain: Gain | None
) -> dict[str, Any]:
    return {
        "time_us": own_us,
        "baseline_time_us": baseline_us,
        "default_time_us": default_us,
        "gain": gain.value if gain else None,
        "gain_low": gain.low if gain else None,
        "gain_high": gain.high if gain else None,
        "gain_confirmed": bool(gain and gain.low > 0),
    }


def _result_times(result: Result) -> dict[str, Any]:
    own_us, baseline_us, default_us = (
        one.time_us if one else None for one in (result, result.reference, result.default)
    )
    return {**_times(own_us, baseline_us, default_us, None if result.kept_baseline else result.gain), "points": []}


def _benchmark_times(benchmark: Benchmark) -> dict[str, Any]:
    def at(point: Point) -> dict[str, Any]:
        def time_us(variant: Variant) -> float | None:
            return timing.time_us if (timing := point.timing(variant, "transfer")) else None

        gain = None if benchmark.result.kept_baseline else point.gain(benchmark.reference)
        times = _times(time_us("tuned"), time_us(benchmark.reference), time_us("default"), gain)
        return {"num_tokens": point.num_tokens, **times}

    return {**at(benchmark.main_point), "points": [at(point) for point in benchmark.points]}
