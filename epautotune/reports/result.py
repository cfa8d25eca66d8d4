"""The report on a tuning result."""

import contextlib
import json
import shlex
from collections import Counter
from collections.abc import Callable

from epautotune.errors import InputError
from epautotune.reports.fabric import FP8_SHARE, fabric_warnings, gigabytes_per_s
from epautotune.reports.report import Report, Table, counted, duration, listed, printable, rate
from epautotune.reports.steps import step_caveats, step_tables, step_verdict
from epautotune.results.benchmark import chosen_in_steps
from epautotune.results.export import export, options_text, starved_gemms, unlike_server
from epautotune.results.fit import known_limits
from epautotune.results.foreign import FORM_TITLES
from epautotune.results.format import Choice, Knobs, Result
from epautotune.results.steps import step_choice
from epautotune.space.settings import OPS

MAX_FAILURES = 10
_BASELINE_SOURCES = {"config": "the settings that the config states", "framework": "the framework's own settings"}


def describe_result(result: Result, path: str | None = None) -> Report:
    """Build the report. `path` is where the result is saved, for the lines to paste."""
    warnings = [*result.notes, *result.warnings, *fabric_warnings(result.ranks, on_gpu(result))]
    if result.workload is None:
        warnings += known_limits(result)
    if is_inference(result):
        warnings += [f"{warning}." for warning in starved_gemms(result)]
    if result.tuning and not result.tuning.finished:
        warnings.insert(0, "The search ended early, so better settings may exist.")
    return Report(
        title=f"{FORM_TITLES.get(result.imported_from or '', 'Tuning result')} for {result.transport.title}",
        verdict=verdict(result),
        warnings=warnings,
        caveats=[*caveats(result), *_step_trade(result), *step_caveats(result)],
        tables=[*step_tables(result), winners_table(result), *_failures(result)],
        facts={**setting_facts(result), **_tuning_facts(result)},
        paste=paste_lines(result, path),
    )


def on_gpu(result: Result) -> bool:
    return bool(result.environment and result.environment.device.startswith("cuda"))


def is_inference(result: Result) -> bool:
    return bool(result.workload and result.workload.mode == "inference")


def baseline_name(result: Result) -> str:
    """Name what the gain is measured against: the default, unless the job has other settings of its own."""
    if result.finalists:  # as the table of steps calls it
        return "baseline"
    if result.baseline and result.default:
        return "default" if result.baseline.pair == result.default.pair else "baseline"
    return "baseline" if result.baseline and result.baseline_source != "default" else "default"


def choices(result: Result) -> dict[str, Choice]:
    """Return the settings in use, then those that they stand beside, by their role."""
    name = baseline_name(result)
    roles: dict[str, Choice | None] = (
        {name: result}
        if result.kept_baseline
        else {"given" if result.imported_from else "winner": result, name: result.reference}
    )
    if not (result.reference and result.default and result.reference.pair == result.default.pair):
        roles.setdefault("default", result.default)
    return {role: choice for role, choice in roles.items() if choice}


def verdict(result: Result) -> str:
    """Lead with the steps' answer. Until they give one, the transfers' is all that is known."""
    if step_choice(result.steps) == "final":
        return step_verdict(result)
    return f"{step_verdict(result)} {_transfer_verdict(result)}".lstrip()


def _step_trade(result: Result) -> list[str]:
    baseline = result.reference
    if not (chosen_in_steps(result) and baseline):
        return []
    text = f"The winner uses {result.pair.sms_text}, and the job's own setting {baseline.pair.num_sms}."
    if result.time_us and baseline.time_us and result.time_us > baseline.time_us:
        text += " Its transfers alone take longer, but the step time decided."
    return [text]


def _transfer_verdict(result: Result) -> str:
    baseline, name, gain = result.reference, baseline_name(result), result.gain
    if result.source == "default":
        return f"These settings were not tuned: they are the {name}'s."
    if result.kept_baseline and result.finalists:
        return f"No transfer is confirmed to be faster than the {name}'s."
    if result.kept_baseline:
        return f"The {name} was kept: no candidate was confirmed to be better."
    if gain is None and result.imported_from:
        return "No gain is known: the file has no timings and no shape. Each job checks the settings before using them."
    if gain is None:
        return f"These settings have not been compared with the {name}."
    change = f"{gain.value:.1%} less" if gain.value >= 0 else f"{-gain.value:.1%} more"
    rounds = f" over {counted(gain.rounds, 'round')}" if gain.rounds else ""
    measured = f"{change} transfer time than the {name} (gain between {gain.low:.1%} and {gain.high:.1%}{rounds})"
    if gain.low > 0:
        return f"Confirmed: the winners take {measured}."
    fewer_sms = ""
    if baseline and result.pair.num_sms < baseline.pair.num_sms:
        fewer_sms = f" They use {result.pair.sms_text} where the {name} uses {baseline.pair.num_sms}."
    return f"No transfer gain is confirmed: the winners take {measured}.{fewer_sms}"


def caveats(result: Result) -> list[str]:
    lines = []
    if result.transport.plain:
        lines.append("These are timings of the torch back end's all-to-all. They say nothing about DeepEP.")
    if result.environment and result.environment.device.startswith("cpu"):
        lines.append("Measured on a CPU: these are not a GPU's timings.")
    if result.environment and result.environment.shared_gpu:
        lines.append("The ranks shared one GPU: this checks correctness only, and the timings mean nothing.")
    return lines


def knob_labels(result: Result) -> dict[str, str]:
    return result.transport.labels(result.workload.num_ranks if result.workload else None)


def knob_text(result: Result, name: str, value: int | None) -> str:
    return str(value or result.transport.knob(name).zero)


def knob_cells(result: Result, knobs: Knobs) -> dict[str, str]:
    return {label: knob_text(result, name, getattr(knobs, name)) for name, label in knob_labels(result).items()}


def link_labels(result: Result) -> list[str]:
    return ["GB/s" if result.transport.plain else "NVL GB/s", "RDMA GB/s"]


def winners_table(result: Result) -> Table:
    link_bytes = (result.traffic.nvl_bytes, result.traffic.rdma_bytes) if result.traffic else (0, 0)
    rows = []
    for op in OPS:
        fp8 = op == "dispatch" and result.workload and result.workload.fp8  # in the forward call alone
        calls = (FP8_SHARE if fp8 else 1) + (not is_inference(result))
        for name, choice in choices(result).items():
            time_us = getattr(choice, f"{op}_us")
            rates = [rate(gigabytes_per_s(calls * num_bytes, time_us)) for num_bytes in link_bytes]
            rows.append([op, name, *knob_cells(result, getattr(choice, op)).values(), duration(time_us), *rates])
    covers = "forward call" if is_inference(result) else "forward and backward call together"
    timed = result.dispatch_us is not None or result.combine_us is not None
    header = ["op", "", *knob_labels(result).values(), "time", *link_labels(result)]
    caption = f"A time is the op's {covers}, on the slowest rank." if timed else ""
    return Table("Settings", header, rows, caption, text_columns=2).without_empty_columns()


def _failures(result: Result) -> list[Table]:
    failed = [trial for trial in result.trials if trial.status not in ("ok", "skipped")]
    if not failed:
        return []
    rows = [
        [str(trial.setting(trial.op, result.transport)), trial.status, trial.cause or ""]
        for trial in failed[:MAX_FAILURES]
    ]
    caption = f"The file lists {len(failed) - MAX_FAILURES} more." if len(failed) > MAX_FAILURES else ""
    return [Table("Failed candidates", ["candidate", "status", "cause"], rows, caption, 3).without_empty_columns()]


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
    return facts


def _side_by_side(result: Result, text_of: Callable[[Choice], str]) -> str:
    own = text_of(result)
    others = [f"{role}: {text_of(one)}" for role, one in choices(result).items() if one is not result and text_of(one)]
    return f"{own} ({', '.join(others)})" if own and others else own


def _megabytes(num_bytes: int | None) -> str:
    return f"{num_bytes / 2**20:,.1f} MB" if num_bytes else ""


def _tuning_facts(result: Result) -> dict[str, str]:
    stated = _BASELINE_SOURCES.get(result.baseline_source or "", "")
    one_node = result.environment and result.environment.num_nodes == 1
    facts = {
        "Baseline": stated if baseline_name(result) == "baseline" else "",
        "Both ops": _side_by_side(result, lambda choice: duration(choice.time_us)),
        "Beside GEMMs": _side_by_side(result, lambda choice: duration(choice.overlap_us)),
        "Buffer per rank": _side_by_side(result, lambda choice: _megabytes(choice.buffer_bytes)),
        "Queue pairs": "" if one_node else str(result.num_qps_per_rank or ""),
    }
    statuses = Counter(trial.status for trial in result.trials)
    facts["Trials"] = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    if tuning := result.tuning:
        counts = {"candidate": tuning.candidates, "call": tuning.calls, "restart": tuning.restarts}
        parts = [tuning.strategy, tuning.routing and f"{tuning.routing} routing"]
        facts["Search"] = ", ".join(filter(None, [*parts, *(counted(n, noun) for noun, n in counts.items() if n)]))
        phases = [f"{phase} {seconds:.1f} s" for phase, seconds in tuning.seconds.items()]
        facts["Time taken"] = listed(phases) if phases else ""
    facts["Source"] = f"{result.source}, made {result.created}" if result.created else ""
    return {name: text for name, text in facts.items() if text}


def paste_lines(result: Result, path: str | None) -> dict[str, str]:
    lines: dict[str, str] = {}
    if result.environment and result.environment.shared_gpu:
        return lines
    if path is not None and printable(path) == path and result.imported_from:
        lines["To time them"] = f"epautotune bench CONFIG --result {shlex.quote(path)}"
        lines["To tune against them"] = f"[deepep]\nbaseline = {json.dumps(path, ensure_ascii=False)}"
    elif path is not None and printable(path) == path and is_inference(result) and not result.transport.plain:
        lines["For vLLM"] = f"EPAUTOTUNE_VLLM_RESULT={shlex.quote(path)} vllm serve ..."
        lines["For SGLang"] = f"epautotune run --result {shlex.quote(path)} -m sglang.launch_server ..."
        for server in ("vLLM", "SGLang"):
            lines[f"For {server}"] += "".join(f"\n# But {text}." for text in unlike_server(result, server))
        with contextlib.suppress(InputError):  # not every transport has such a file
            lines["Or as SGLang's --deepep-config"] = export(result, "sglang")
    elif path is not None and printable(path) == path:
        lines["In the training TOML"] = f"[deepep]\nresult = {json.dumps(path, ensure_ascii=False)}"
        if not result.transport.plain:
            lines["For an unmodified script"] = f"epautotune run --result {shlex.quote(path)} train.py"
    with contextlib.suppress(InputError):  # not every transport has such a form
        lines["Or in Megatron's launch script"] = export(result, "megatron")
    if not result.transport.plain:
        lines["In your own DeepEP calls"] = export(result, "python")
    return lines
