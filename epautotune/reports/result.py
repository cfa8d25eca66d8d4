"""The report on a tuning result."""

import contextlib
import json
import shlex
from collections import Counter

from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.reports.fabric import FP8_SHARE, fabric_warnings, gigabytes_per_s
from epautotune.reports.report import Report, Table, counted, duration, listed, printable, rate
from epautotune.results.fit import known_limits, options_text, starved_gemms, unlike_server
from epautotune.results.format import FORM_TITLES, Breakdown, Choice, Result, Steps
from epautotune.results.summary import Summary, gain_text, step_duration, summarize
from epautotune.space.settings import OPS

MAX_FAILURES = 10
_BASELINE_SOURCES = {"config": "the settings that the config states", "framework": "the framework's own settings"}


def describe_result(result: Result, path: str | None = None) -> Report:
    """Build the report. `path` is where the result is saved, for the lines to paste."""
    warnings = [*result.notes, *result.warnings, *fabric_warnings(result.ranks, result.on_gpu)]
    if result.workload is None:
        warnings += known_limits(result)
    if result.is_inference:
        warnings += [f"{warning}." for warning in starved_gemms(result)]
    if result.tuning and not result.tuning.finished:
        warnings.insert(0, "The search ended early, so better settings may exist.")
    summary = summarize(result)
    return Report(
        title=f"{FORM_TITLES.get(result.imported_from or '', 'Tuning result')} for {result.transport.title}",
        verdict=summary["verdict"],
        warnings=warnings,
        caveats=[*caveats(result), *_step_caveats(result)],
        tables=[_step_table(result), _winners_table(result), _totals_table(result), _failures(result)],
        facts={**setting_facts(result), "Transfer gain": gain_text(summary, "gain"), **_tuning_facts(result)},
        paste=paste_lines(result, path),
        breakdown=summary["breakdown"] or "",
        shares=_shares(result.breakdown) if result.breakdown else {},
        cost=_cost(result, summary),
    )


def _shares(found: Breakdown) -> dict[str, float]:
    transfer, waiting = max(found.transfer_share, 0), max(found.wait_share, 0)
    return {"transfer": transfer, "waiting": waiting, "the rest": max(1 - transfer - waiting, 0)}


def _cost(result: Result, summary: Summary) -> str:
    if not (result.workload and (spent := summary["tuning_gpu_hours"])):
        return ""
    saved = summary["gpu_hours_saved_per_day"]
    worth = f" and saves {saved:,.1f} a day" if saved else ". Without a gain in steps, no saving is counted"
    group = f"each expert-parallel group of {counted(result.workload.num_ranks, 'rank')}"
    return f"For {group}, tuning cost {spent:,.{2 if spent >= 0.01 else 4}f} GPU-hours{worth}."


def choices(result: Result) -> dict[str, Choice]:
    """Return the settings in use, then those that they stand beside, by their role."""
    role = "baseline" if result.kept_baseline else "given" if result.imported_from else "winner"
    roles: dict[str, Choice] = {role: result}
    if result.reference:
        roles.setdefault("baseline", result.reference)
    if result.default and result.default.pair != roles["baseline"].pair:
        roles["default"] = result.default
    return roles


def step_roles(result: Result) -> list[str]:
    """Give each point of the steps its role, if it has one. They are in the order of the finalists."""
    roles = {index: "winner" for index, one in enumerate(result.finalists) if one.pair == result.pair}
    roles = (roles if result.chosen_in_steps else {}) | {0: "baseline"}
    return [roles.get(index, "") for index in range(len((result.steps or Steps()).points))]


def _step_caveats(result: Result) -> list[str]:
    if result.chosen_in_steps and (own := result.reference):
        slower = result.time_us and own.time_us and result.time_us > own.time_us
        trade = " Its transfers alone take longer, but the step time decided." if slower else ""
        return [
            f"The winner uses {result.pair.sms_text}, and the job's own setting {own.pair.num_sms}.{trade} A restart "
            "tries it first, and keeps it while its steps show a gain. Given as a result, it is applied unchecked."
        ]
    if result.finalists and not result.steps:
        return [
            f"The finalists, at {listed(sorted({one.pair.num_sms for one in result.finalists}))} SMs, are not yet "
            "compared in steps. A job with this config and cache starts on its own SM count, and leaves it only for a "
            "gain in its steps. Given as a result, this file applies the transfer pick, which may slow the steps."
        ]
    return []


def _step_table(result: Result) -> Table:
    steps, transfers, rows = result.steps or Steps(), dict(enumerate(one.time_us for one in result.finalists)), []
    for index, (role, point) in enumerate(zip(step_roles(result), steps.points, strict=True)):
        known = index and None not in (point.gain, point.low, point.high)
        gain = [f"{point.gain:+.1%}", f"{point.low:+.1%} to {point.high:+.1%}"] if known else ["", ""]
        cells = [step_duration(point.step_s), *gain, str(point.steps), duration(transfers.get(index))]
        rows.append([role, str(point.num_sms), *cells])
    header = ["", "SMs", "step", "gain", "interval", "steps timed", "transfers"]
    caption = f"From {counted(steps.count, 'step')} of the job. Transfers are one layer's, timed at start-up."
    return Table("Step time", header, sorted(rows, key=lambda row: int(row[1])), caption)


def caveats(result: Result) -> list[str]:
    lines = []
    if result.transport.plain:
        lines.append("These are timings of the torch back end's all-to-all. They say nothing about DeepEP.")
    if result.environment and result.environment.device.startswith("cpu"):
        double = "" if result.transport.plain else "SIMULATED, with a stand-in for DeepEP. "  # the real one needs GPUs
        lines.append(f"{double}Measured on a CPU: these are not a GPU's timings.")
    if result.shared_gpu:
        lines.append("The ranks shared one GPU: this checks correctness only, and the timings mean nothing.")
    return lines


def knob_labels(result: Result) -> dict[str, str]:
    return result.transport.labels(result.workload.num_ranks if result.workload else None)


def knob_text(result: Result, name: str, value: int | None) -> str:
    return str(value or result.transport.knob(name).zero)


def link_labels(result: Result) -> list[str]:
    return ["GB/s" if result.transport.plain else "NVL GB/s", "RDMA GB/s"]


def _winners_table(result: Result) -> Table:
    link_bytes = (result.traffic.nvl_bytes, result.traffic.rdma_bytes) if result.traffic else (0, 0)
    rows = []
    for op in OPS:
        fp8 = op == "dispatch" and result.workload and result.workload.fp8  # in the forward call alone
        calls = (FP8_SHARE if fp8 else 1) + (not result.is_inference)
        for name, choice in choices(result).items():
            time_us = getattr(choice, f"{op}_us")
            rates = [rate(gigabytes_per_s(calls * num_bytes, time_us)) for num_bytes in link_bytes]
            knobs = [knob_text(result, knob, getattr(getattr(choice, op), knob)) for knob in knob_labels(result)]
            rows.append([op, name, *knobs, duration(time_us), *rates])
    covers = "forward call" if result.is_inference else "forward and backward call together"
    timed = result.dispatch_us is not None or result.combine_us is not None
    header = ["op", "", *knob_labels(result).values(), "time", *link_labels(result)]
    caption = f"A time is the op's {covers}, on the slowest rank." if timed else ""
    return Table("Settings", header, rows, caption, text_columns=2)


def _failures(result: Result) -> Table:
    failed = [trial for trial in result.trials if trial.status not in ("ok", "skipped")]
    rows = [
        [str(trial.setting(trial.op, result.transport)), trial.status, trial.cause or ""]
        for trial in failed[:MAX_FAILURES]
    ]
    caption = f"The file lists {len(failed) - MAX_FAILURES} more." if len(failed) > MAX_FAILURES else ""
    return Table("Failed candidates", ["candidate", "status", "cause"], rows, caption, 3)


def setting_facts(result: Result) -> dict[str, str]:
    """Say what was measured, and on what."""
    facts = {}
    if work := result.workload:
        facts["Workload"] = (
            f"{counted(work.num_ranks, 'rank')} x {counted(work.num_tokens, 'token')}, hidden {work.hidden}, "
            f"top-{work.top_k} of {work.num_experts} experts, {work.dtype}{', FP8 dispatch' * work.fp8}, {work.mode}"
        )
    if options := options_text(result):
        facts["Options"] = options
    if env := result.environment:
        versions = {"DeepEP": env.release, "torch": env.torch, "CUDA": env.cuda, "driver": env.driver}
        parts = [env.gpu or env.device, counted(env.num_nodes, "node")]
        facts["Machine"] = ", ".join(filter(None, [*parts, *(f"{k} {v}" for k, v in versions.items() if v)]))
        facts["Variables"] = " ".join(map("=".join, (env.variables or {}).items()))
    return facts


def _totals_table(result: Result) -> Table:
    rows = []
    for role, one in choices(result).items():
        size = f"{one.buffer_bytes / MB:,.1f} MB" if one.buffer_bytes else ""
        rows += [[role, duration(one.time_us), duration(one.overlap_us), size]] if one.time_us or size else []
    return Table("Both ops", ["", "time", "beside GEMMs", "buffer per rank"], rows)


def _tuning_facts(result: Result) -> dict[str, str]:
    one_node = result.environment and result.environment.num_nodes == 1
    facts = {
        "Baseline": _BASELINE_SOURCES.get(result.baseline_source or "", "the default" if result.default else ""),
        "Queue pairs": "" if one_node else str(result.num_qps_per_rank or ""),
    }
    statuses = Counter(trial.status for trial in result.trials)
    facts["Trials"] = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    if tuning := result.tuning:
        counts = {"candidate": tuning.candidates, "call": tuning.calls, "restart": tuning.restarts}
        parts = [tuning.strategy, tuning.routing and f"{tuning.routing} routing"]
        facts["Search"] = ", ".join(filter(None, [*parts, *(counted(n, noun) for noun, n in counts.items() if n)]))
        facts["Time taken"] = listed(f"{phase} {seconds:.1f} s" for phase, seconds in tuning.seconds.items())
    facts["Source"] = f"{result.source}, made {result.created}" if result.created else ""
    return facts


def paste_lines(result: Result, path: str | None) -> dict[str, str]:
    """List the lines that apply the winners, by where they go."""
    if result.shared_gpu:
        return {}
    lines = _lines_with_path(result, path) if path is not None and printable(path) == path else {}
    forms = {"sglang": "Or as SGLang's --deepep-config"} if "For SGLang" in lines else {}
    forms |= {} if result.is_inference else {"megatron": "Or in Megatron's launch script"}
    forms["python"] = "In your own DeepEP calls"
    for form, place in () if result.transport.plain else forms.items():
        with contextlib.suppress(InputError):  # not every transport has every form
            lines[place] = result.exported(form)
    return lines


def _lines_with_path(result: Result, path: str) -> dict[str, str]:
    word, text = shlex.quote(path), json.dumps(path, ensure_ascii=False)
    if result.imported_from:
        timing = f"epautotune bench CONFIG --result {word}"
        return {"To time them": timing, "To tune against them": f"[deepep]\nbaseline = {text}"}
    if result.is_inference and not result.transport.plain:
        commands = {
            "vLLM": f"EPAUTOTUNE_VLLM_RESULT={word} vllm serve ...",
            "SGLang": f"epautotune run --result {word} -m sglang.launch_server ...",
        }
        return {
            f"For {server}": "\n".join([command, *(f"# But {but}." for but in unlike_server(result, server))])
            for server, command in commands.items()
        }
    script = {} if result.transport.plain else {"For an unmodified script": f"epautotune run --result {word} train.py"}
    return {"In the training TOML": f"[deepep]\nresult = {text}", **script}
