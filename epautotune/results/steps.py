"""A job's comparison of the finalists in its own steps: as the cache keeps it, and as it changes a result."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from pydantic import Field

from epautotune.results.format import Choice, Duration, Record, Result, Steps, Whole

_TEXT_SUFFIXES, _MOST_BYTES = (".py", ".toml", ".yaml", ".yml", ".json"), 2**20
# What differs between two starts of one job, and has no bearing on its step time: these options, and all paths.
_INCIDENTAL = re.compile(
    r"^(save|load|resume|ckpt)|wandb|tensorboard|(?<![a-z])"
    r"(steps?|iters|iterations|epochs?|samples|save|load|resume|name|id|seed|port|addr|rank|lr|stop|interval|freq)$",
    re.IGNORECASE,
)
_NAME, _PATH = re.compile(r"""[\s"'+-]*([\w.-]*)"""), re.compile(r"/|\.[a-z]{2,5}$")


class StepRecord(Record):
    """How far one job has come. Finalists are counted as in the cache entry of `key`."""

    format: int
    key: dict[str, Any]
    job: dict[str, Any]  # what tells it from other jobs of that shape
    winner: Whole = 0
    steps: Steps = Steps()
    history: list[tuple[int, Duration | None, float]] = Field(default_factory=list)  # finalist, seconds and tokens
    cut_short: bool = False  # by max_steps

    def settles(self, max_steps: int) -> bool:
        """Tell whether a start with this limit has nothing left to compare."""
        return self.steps.final and not (self.cut_short and self.steps.count < max_steps)

    def fits(self, result: Result) -> bool:
        return max([self.winner, *(step[0] for step in self.history)]) < len(result.finalists)


def command_line() -> list[str]:
    """List what the program was started with, its own text and that of its config files, less what is incidental."""
    kept, option = [], ""
    for argument in sys.argv:
        name, equals, value = argument.partition("=")
        option, value = name if equals or name.startswith("-") else option, value if equals else argument
        if not _is_incidental(option) and (option or not value.isdecimal()):  # a bare number may count the steps
            kept += _content(value) or ([] if _PATH.search(value) else [argument])
        option = "" if equals else option
    return kept


def _is_incidental(line: str) -> bool:
    name = _NAME.match(line)
    return bool(name and _INCIDENTAL.search(name[1]))


def _content(name: str) -> list[str]:
    if not (name.endswith(_TEXT_SUFFIXES) and os.path.isfile(name) and os.access(name, os.R_OK)):
        return []
    with Path(name).open(errors="replace") as file:
        return [line for line in file.read(_MOST_BYTES).splitlines() if not _is_incidental(line)]


def with_choice(result: Result, winner: int, steps: Steps) -> Result:
    """Return the result with a finalist as its winner. The transfer gain holds only for the transfer pick."""
    finalist = result.finalists[winner]
    if finalist.pair == result.pair:
        return result.model_copy(update={"steps": steps})
    chosen = {name: getattr(finalist, name) for name in Choice.model_fields}
    num_qps = result.num_qps_per_rank and max(result.num_qps_per_rank, finalist.pair.num_sms)
    return result.model_copy(update=chosen | {"steps": steps, "gain": None, "ranks": [], "num_qps_per_rank": num_qps})


def describe(steps: Steps) -> str:
    """Say what a finished comparison found."""
    if steps.stopped:
        return f"Steps were not compared: {steps.stopped}."
    share = f" DeepEP's calls take about {steps.transfer_share:.0%} of a step." if steps.transfer_share else ""
    if steps.step_s is None or steps.baseline_step_s is None:
        return "No gain: too few steps could be timed, so the job keeps its own setting. Raise max_steps."
    if steps.gain is None:
        return f"No gain: nothing beat the job's own setting, at {step_duration(steps.baseline_step_s)} a step.{share}"
    return (
        f"Steps take {steps.gain.value:.1%} less time ({steps.gain.low:.1%} to {steps.gain.high:.1%}) than with the "
        f"job's own setting: {step_duration(steps.step_s)} against {step_duration(steps.baseline_step_s)}.{share}"
    )


def step_duration(seconds: float | None) -> str:
    """Keep a digit more than other times have, as steps differ by a percent."""
    if seconds is None:
        return ""
    return f"{seconds:.3f} s" if round(seconds, 4) >= 1 else f"{1000 * seconds:.1f} ms"


def step_choice(steps: Steps | None, finalists: bool = True) -> str | None:
    """Name how far the comparison has come. None if there is nothing to compare."""
    if steps is None:
        return "untried" if finalists else None
    return "stopped" if steps.stopped else "final" if steps.final else "comparing"


def step_values(steps: Steps | None, finalists: bool = True) -> dict[str, Any]:
    """List the step answer as plain data. The gain is 0 where timed steps kept the baseline, and None if unknown."""
    choice, steps = step_choice(steps, finalists), steps or Steps()
    gain = steps.gain
    return {
        "step_choice": choice,
        "step_s": steps.step_s,
        "baseline_step_s": steps.baseline_step_s,
        "step_gain": gain.value if gain else 0.0 if steps.step_s else None,
        "step_gain_low": gain.low if gain else None,
        "step_gain_high": gain.high if gain else None,
        "transfer_share": steps.transfer_share,
        "steps_compared": steps.count or None,
    }
