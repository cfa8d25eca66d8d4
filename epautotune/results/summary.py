"""A result's verdict, as plain data and as one sentence. The log, `metrics()` and every report show this one."""

import math
from typing import Any

from epautotune.config.schema import is_disabled
from epautotune.results.format import Breakdown, Gain, Result, Steps

Summary = dict[str, Any]
_CAUSES = {
    "gc": "whose host pauses in garbage collection",
    "link": "whose own transfers end late",
    "rows": "which receives more rows than the others",
    "host": "which is late with its own work",
}
_ADVICE = {
    "gc": "Collect garbage on all ranks in the same step",
    "node": "Look at that node",
    "router": "Balance the router",
    "compare": "Try other transports with `epautotune compare`",
}


def summarize(result: Result) -> Summary:
    """Say which settings won, what they gain in transfers and in steps, and why. What is not known is None."""
    return {
        "source": result.source,
        "backend": result.backend,
        "num_sms": result.pair.num_sms,
        "kept_baseline": result.kept_baseline,
        **transfer_values(result, result.gain),
        **dict.fromkeys(Breakdown.model_fields),
        **step_values(result.steps, bool(result.finalists)),
        **breakdown_values(result.breakdown),
        **_gpu_hours(result),
        "verdict": step_verdict(result) or f"{_transfer_verdict(result)}.",
        "breakdown": result.breakdown and describe_breakdown(result.breakdown),
    }


def verdict(result: Result) -> str:
    """Word the verdict for a running job's log, with no full stop."""
    cause = ", as EPAUTOTUNE_DISABLE is set" if result.source == "default" and is_disabled() else ""
    return summarize(result)["verdict"].removesuffix(".") + cause


def values(result: Result) -> dict[str, float | str]:
    """List the verdict as numbers and short strings for a dashboard, without what is not known."""
    summary, baseline, tuning = summarize(result), result.reference, result.tuning
    found = {
        **{name: summary[name] for name in ("source", "backend", "num_sms", "gain", "gain_low", "gain_high")},
        **{f"{setting.op}_{name}": value for setting in result.pair for name, value in setting.swept},
        **{f"{setting.op}_num_sms": setting.num_sms for setting in result.pair if not result.transport.shares_sms},
        "transfer_us": result.time_us,
        "baseline_num_sms": baseline.pair.num_sms if baseline else None,
        "baseline_transfer_us": baseline.time_us if baseline else None,
        "tuning_s": sum(tuning.seconds.values()) if tuning and result.source in ("tuned", "default") else 0.0,
        "warnings": len(result.warnings),
        **step_values(result.steps, finalists=False),
        **breakdown_values(result.breakdown),
    }
    return {name: value for name, value in found.items() if value is not None}


def _gain_values(name: str, gain: Gain | None, kept_baseline: bool) -> Summary:
    """List a gain and its interval. It is 0 where a comparison kept the baseline, and None where none was made."""
    figures = (gain.value, gain.low, gain.high) if gain else (0.0 if kept_baseline else None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), figures, strict=True))


def transfer_values(result: Result, measured: Gain | None) -> Summary:
    """List the gain in transfer time, as the result's tune or a benchmark of it has measured it."""
    gain = None if result.kept_baseline else measured
    kept = result.kept_baseline and result.source != "default"  # which was compared with nothing
    return {**_gain_values("gain", gain, kept), "gain_confirmed": bool(gain and gain.low > 0)}


def step_values(steps: Steps | None, finalists: bool = True) -> Summary:
    """List the answer of the steps. Only a finished comparison has a gain, and without finalists there is none."""
    choice = steps and ("stopped" if steps.stopped else "final" if steps.final else "comparing")
    choice, steps = choice or ("untried" if finalists else None), steps or Steps()
    decided = choice == "final" and steps.step_s is not None and steps.baseline_step_s is not None
    return {
        "step_choice": choice,
        "step_s": steps.step_s,
        "baseline_step_s": steps.baseline_step_s,
        **_gain_values("step_gain", steps.gain if decided else None, decided),
        "transfer_share": steps.transfer_share,
        "steps_compared": steps.count or None,
    }


def breakdown_values(breakdown: Breakdown | None) -> Summary:
    """List what was measured in a sample of steps. Its `transfer_share` takes the place of the estimate."""
    return {name: getattr(breakdown, name) for name in Breakdown.model_fields} if breakdown else {}


def _gpu_hours(result: Result) -> Summary:
    """List what tuning cost one expert-parallel group, and what it saves the group on a day of untuned steps."""
    gpus, steps = result.workload.num_ranks if result.workload and not result.shared_gpu else 0, result.steps or Steps()
    tuning_s, gain = sum(result.tuning.seconds.values()) if result.tuning else 0, step_values(steps)["step_gain"]
    losses_s = (one.steps * max((one.step_s or 0) - (steps.baseline_step_s or math.inf), 0) for one in steps.points)
    return {
        "tuning_gpu_hours": gpus * (tuning_s + sum(losses_s)) / 3600 if gpus and tuning_s else None,
        "gpu_hours_saved_per_day": gpus * 24 * gain if gpus and gain is not None else None,
    }


def describe_breakdown(found: Breakdown) -> str:
    """Say where a step's time goes, and the one next step that is worth most."""
    text = f"A step is {found.transfer_share:.0%} transfer and {found.wait_share:.0%} waiting"
    if found.cause:
        text += f", mostly for rank {found.late_rank} ({found.late_host}), {_CAUSES[found.cause]}"
    if found.imbalance:
        text += f". The busiest rank receives {found.imbalance:.2f} times the mean of rows"
    if found.advice is None:
        return f"{text}. Nothing here is worth changing."
    return f"{text}. {_ADVICE[found.advice]}: that can save at most {found.advice_share or 0:.0%} of a step."


def gain_text(summary: Summary, name: str) -> str:
    """Write `gain` or `step_gain` with its interval. Empty where no comparison was made."""
    value, low, high = (summary[name + end] for end in ("", "_low", "_high"))
    return "" if value is None else "no gain" if low is None else f"{value:.1%} ({low:.1%} to {high:.1%})"


def step_duration(seconds: float | None) -> str:
    """Write a step's time with a digit more than other times have, as steps differ by a percent."""
    if seconds is None:
        return ""
    return f"{seconds:.3f} s" if round(seconds, 4) >= 1 else f"{1000 * seconds:.1f} ms"


def step_verdict(result: Result) -> str:
    """Say what the steps found. Empty until their comparison is over."""
    return describe(steps) if (steps := result.steps) and (steps.final or steps.stopped) else ""


def describe(steps: Steps) -> str:
    """Say what a finished comparison in steps found."""
    if steps.stopped:
        return f"Steps were not compared: {steps.stopped}."
    if steps.step_s is None or steps.baseline_step_s is None:
        return "No gain: too few steps could be timed, so the job keeps its own setting. Raise max_steps."
    if steps.gain is None and any((point.low or 0) > 0 for point in steps.points):
        return "No gain was proved, so the job keeps its own setting. Another looked faster: try a higher max_steps."
    if steps.gain is None:
        return f"No gain: nothing beat the job's own setting, at {step_duration(steps.baseline_step_s)} a step."
    return (
        f"Steps take {steps.gain.value:.1%} less time ({steps.gain.low:.1%} to {steps.gain.high:.1%}) than with the "
        f"job's own setting: {step_duration(steps.step_s)} against {step_duration(steps.baseline_step_s)}."
    )


def _transfer_verdict(result: Result) -> str:
    gain, baseline = result.gain, result.reference
    if result.source == "default":
        return "Not tuned"
    if result.steps:
        return "Steps are still being compared. The job keeps its own SM count unless they show a gain"
    if result.kept_baseline and result.finalists:
        return "No transfer is faster than the baseline's"
    if result.kept_baseline:
        return "No gain: nothing was confirmed to beat the baseline, which is kept"
    if gain is None or baseline is None:
        return "Not compared with a baseline"
    return (
        f"Transfers take {abs(gain.value):.1%} {'less' if gain.value >= 0 else 'more'} time than with the baseline's "
        f"{baseline.pair.num_sms} SMs, a gain between {gain.low:.1%} and {gain.high:.1%}"
        + ", which is within the noise"
        * (gain.low <= 0 <= gain.high)
    )
