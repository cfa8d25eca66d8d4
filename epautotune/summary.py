"""`epautotune.metrics`: the settings in force and their gain, for a dashboard."""

import contextlib

from epautotune.results.format import Steps
from epautotune.results.steps import step_values, with_choice
from epautotune.state import STATE


def metrics() -> dict[str, float | str]:
    """Return a flat dict of numbers and short strings, for wandb or TensorBoard. It is empty before any setup.

    Every key starts with `epautotune/`. Gains are shares of the baseline's time: `gain` of its transfers, and
    `step_gain` of its steps. No rank is waited for.
    """
    with contextlib.suppress(RuntimeError):  # the store may be gone by now
        _read_choice()
    result = STATE.shown
    if result is None:
        return {}
    baseline, gain, tuning = result.reference, result.gain, result.tuning
    values: dict[str, float | str | None] = {
        "source": result.source,
        "backend": result.backend,
        "num_sms": result.pair.num_sms,
        **{f"{setting.op}_{name}": value for setting in result.pair for name, value in setting.swept},
        **{f"{setting.op}_num_sms": setting.num_sms for setting in result.pair if not result.transport.shares_sms},
        "transfer_us": result.time_us,
        "baseline_num_sms": baseline.pair.num_sms if baseline else None,
        "baseline_transfer_us": baseline.time_us if baseline else None,
        "gain": gain.value if gain else 0.0 if result.kept_baseline else None,
        "gain_low": gain.low if gain else None,
        "gain_high": gain.high if gain else None,
        "tuning_s": sum(tuning.seconds.values()) if tuning and result.source in ("tuned", "default") else 0.0,
        "warnings": len(result.warnings),
    }
    if not (STATE.stepper or result is STATE.result or result.overrides_framework):  # the framework runs its own
        values = {name: values[name] for name in ("source", "backend", "gain", "tuning_s", "warnings")}
    if STATE.stepper or STATE.board or result.steps:
        values |= step_values(result.steps or Steps())
    return {f"epautotune/{name}": value for name, value in values.items() if value is not None}


def _read_choice() -> None:
    """Bring a rank with no experts up to date, as it may be the one that feeds the dashboard."""
    if STATE.board and (result := STATE.result) and (order := STATE.board.last()).verdict:
        STATE.board, steps = None, Steps.model_validate_json(order.verdict)
        if order.finalist is not None:
            STATE.result = with_choice(result, order.finalist, steps)
        elif not result.steps:
            STATE.result = result.model_copy(update={"steps": steps})
