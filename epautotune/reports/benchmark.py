"""The report on a benchmark."""

from epautotune.reports.fabric import fabric_warnings, link_warning
from epautotune.reports.report import Report, Table, counted, duration, listed, rate
from epautotune.reports.result import (
    caveats,
    is_inference,
    knob_cells,
    link_labels,
    on_gpu,
    paste_lines,
    setting_facts,
)
from epautotune.reports.steps import step_verdict
from epautotune.results.benchmark import CALLS, VARIANTS, Benchmark, Point, Scope, Timing, Variant, chosen_in_steps
from epautotune.results.format import Choice, Gain, Result
from epautotune.space.settings import OPS


def describe_benchmark(benchmark: Benchmark) -> Report:
    result = benchmark.result
    calls = "the two forward calls" if is_inference(result) else "the four calls"
    tables = [
        _by_tokens(benchmark, "transfer", f"Transfer time: {calls} together"),
        _by_tokens(benchmark, "layer", "The whole layer, experts included"),
        _by_call(benchmark),
    ]
    facts = {**setting_facts(result), "Tuned": _settings(result, result)}
    if result.baseline and benchmark.reference == "baseline":
        facts["Baseline"] = _settings(result, result.baseline)
    if result.default:
        facts["Default"] = _settings(result, result.default)
    facts["Rounds"] = f"{benchmark.rounds}, each timing every variant once"
    for link, (crossing_gbs, link_gbs) in _link_use(benchmark).items():
        facts[link] = f"at best {rate(crossing_gbs)} GB/s cross the link, whose rate is {rate(link_gbs)} GB/s"
    return Report(
        title=f"Benchmark of {result.transport.title}",
        verdict=" ".join(filter(None, [*_steps(result), _verdict(benchmark)])),
        warnings=[*_losses(benchmark), *fabric_warnings(benchmark.ranks, on_gpu(result)), *result.notes],
        caveats=[*_estimate(benchmark), *caveats(result)],
        tables=[table for table in tables if table.rows],
        facts=facts,
        paste={} if benchmark.refutes_winners else paste_lines(result, None),
    )


def distinct_variants(benchmark: Benchmark) -> list[Variant]:
    """Return the variants that differ. The tuned settings may be the baseline or the default, and that all-to-all."""
    result, variants = benchmark.result, list(VARIANTS)
    same = {"tuned": result.kept_baseline, "all-to-all": result.transport.plain}
    if benchmark.reference == "baseline":
        variants.insert(1, "baseline")
        same["default"] = bool(result.default and result.default.pair == result.pair)
    return [variant for variant in variants if not same.get(variant)]


def _settings(result: Result, choice: Choice) -> str:
    cells = {op: knob_cells(result, getattr(choice, op)).items() for op in OPS}
    return "; ".join(f"{op}: {', '.join(map(' '.join, cells[op]))}" for op in OPS)


def _steps(result: Result) -> list[str]:
    if chosen_in_steps(result):
        return ["The winner was chosen by its job's step time, which transfers do not judge.", step_verdict(result)]
    return [step_verdict(result)]


def _verdict(benchmark: Benchmark) -> str:
    where, gain = f"At {counted(benchmark.main_point.num_tokens, 'token')}", benchmark.gain
    other, own = benchmark.reference, "given" if benchmark.result.imported_from else "tuned"
    if benchmark.result.kept_baseline:
        return f"The {other} was kept, so there is no gain over it to show."
    if gain is None:
        return f"The {own} settings were not compared with the {other}."
    interval = f"gain between {gain.low:.1%} and {gain.high:.1%}"
    if gain.low > 0:
        return f"{where} the {own} settings take {gain.value:.1%} less transfer time than the {other} ({interval})."
    if gain.high < 0:
        loss = f"{-gain.value:.1%} more transfer time than the {other} (at least {-gain.high:.1%})"
        return f"{where} the {own} settings take {loss}."
    return f"{where} the {own} settings and the {other} cannot be told apart ({interval})."


def _losses(benchmark: Benchmark) -> list[str]:
    def lost_to(variant: Variant, points: list[Point]) -> str:
        gains = [(point.num_tokens, point.gain(variant)) for point in points]
        lost = [f"{tokens:,}" for tokens, gain in gains if gain and gain.high < 0]
        return listed(lost) if lost else ""

    lines, own = [], benchmark.main_point
    if benchmark.refutes_winners:
        lines.append(
            f"The winner loses to the {benchmark.reference} at the job's own {counted(own.num_tokens, 'token')}. "
            "Do not use these settings: run `epautotune tune CONFIG --force`."
        )
    if tokens := lost_to("all-to-all", benchmark.points):
        remedy = " If your job runs there, you may not need DeepEP." * (not benchmark.result.transport.plain)
        lines.append(f"Plain all-to-all wins at {tokens} tokens.{remedy}")
    if chosen_in_steps(benchmark.result):  # it may give up transfer time for compute
        return lines
    if tokens := lost_to(benchmark.reference, [point for point in benchmark.points if point is not own]):
        lines.append(
            f"The winner loses to the {benchmark.reference} at {tokens} tokens. If your job runs there, tune for it "
            "with [deepep] num_tokens."
        )
    for link, (crossing_gbs, link_gbs) in _link_use(benchmark).items():
        lines += filter(None, [link_warning(link, crossing_gbs, link_gbs)])
    return lines


def _link_use(benchmark: Benchmark) -> dict[str, tuple[float, float]]:
    """Return the fastest tuned call's GB/s over the link that limits it, and that link's rate."""
    result, links = benchmark.result, benchmark.links
    if not (links and result.workload and result.environment and result.workload.num_ranks > 1):
        return {}
    nodes = result.environment.num_nodes
    link, name, peers = ("RDMA", "rdma_gbs", nodes) if nodes > 1 else ("NVLink", "nvl_gbs", result.workload.num_ranks)
    timings = [point.timing("tuned", call) for point in benchmark.points for call in CALLS]
    best_gbs = max((getattr(timing, name) or 0 for timing in timings if timing), default=0)
    link_gbs = getattr(links, name)
    # DeepEP's count includes the tokens that stay where they are, one share in `peers`.
    return {link: (best_gbs * (peers - 1) / peers, link_gbs)} if best_gbs and link_gbs else {}


def _estimate(benchmark: Benchmark) -> list[str]:
    estimate = benchmark.estimate
    if estimate is None or benchmark.result.kept_baseline or chosen_in_steps(benchmark.result):
        return []
    change = f"{abs(estimate.saved_ms_per_step):,.2f} ms {'saved' if estimate.saved_ms_per_step >= 0 else 'lost'}"
    gain = benchmark.gain
    change += " (within the noise)" * bool(gain and gain.low <= 0 <= gain.high)
    step = counted(estimate.layer_passes // estimate.micro_steps, "MoE layer")
    if estimate.data_parallel_ranks:
        ranks = counted(estimate.data_parallel_ranks, "data-parallel rank")
        step += f" x {counted(estimate.micro_steps, 'micro-step')} on {ranks}"
    text = f"{change} per step of {step}, if no transfer overlaps with compute"
    if estimate.steps_to_repay and estimate.tuning_s:
        text += f"; {counted(estimate.steps_to_repay, 'step')} repay the {estimate.tuning_s:,.1f} s of tuning"
    return [f"Estimate: {text}. No step was timed."]


def _with_spread(timing: Timing | None) -> str:
    if timing is None or not timing.time_us:
        return ""
    return f"{duration(timing.time_us)} {f'~{(timing.p75_us - timing.p25_us) / timing.time_us:.0%}':>4}"


def _gain_text(gain: Gain | None) -> str:
    if gain is None:
        return ""
    text = f"{gain.value:+.1%}" if gain.value > -1 else f"{1 - gain.value:.1f}x slower"
    return text if gain.low > 0 or gain.high < 0 else f"({text})"


def _by_tokens(benchmark: Benchmark, scope: Scope, title: str) -> Table:
    variants = distinct_variants(benchmark)
    rivals = [variant for variant in variants[1:] if variant in (benchmark.reference, "all-to-all")]
    rows = [
        [
            f"{point.num_tokens:,}",
            *(_with_spread(point.timing(variant, scope)) for variant in variants),
            *(_gain_text(point.gain(variant, scope)) for variant in rivals),
        ]
        for point in benchmark.points
        if point.timing("tuned", scope)
    ]
    header = ["tokens", *variants, *(f"vs {variant}" for variant in rivals)]
    caption = "Medians of the slowest rank, ~ their interquartile range. A gain in brackets is within the noise."
    return Table(title, header, rows, caption if scope == "transfer" else "", text_columns=0)


def _by_call(benchmark: Benchmark) -> Table:
    point = benchmark.main_point
    rows = [
        [call, variant, _with_spread(timing), rate(timing.nvl_gbs), rate(timing.rdma_gbs)]
        for call in CALLS
        for variant in distinct_variants(benchmark)
        if (timing := point.timing(variant, call))
    ]
    header = ["call", "", "time", *link_labels(benchmark.result)]
    caption = "The backward of combine is a cached dispatch, and the backward of dispatch a combine."
    title = f"Each call at {counted(point.num_tokens, 'token')}"
    return Table(title, header, rows, "" if is_inference(benchmark.result) else caption, 2).without_empty_columns()
