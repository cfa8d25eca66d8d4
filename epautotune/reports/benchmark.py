"""The report on a benchmark."""

from epautotune.reports.fabric import fabric_warnings
from epautotune.reports.report import Report, Table, counted, duration, listed, rate
from epautotune.reports.result import caveats, link_labels, paste_lines, setting_facts
from epautotune.results.benchmark import CALLS, Benchmark, Point, Scope, Timing, Variant
from epautotune.results.format import Gain
from epautotune.results.summary import step_verdict

POOR_LINK_SHARE = 0.4  # DeepEP's published figures lie above 0.75 of the link rate


def describe_benchmark(benchmark: Benchmark) -> Report:
    result = benchmark.result
    calls = "the two forward calls" if result.is_inference else "the four calls"
    tables = [
        _by_tokens(benchmark, "transfer", f"Transfer time: {calls} together"),
        _by_tokens(benchmark, "layer", "The whole layer, experts included"),
        _by_call(benchmark),
    ]
    baseline = result.baseline if benchmark.reference == "baseline" else None
    settings = {"Tuned": result, "Baseline": baseline, "Default": result.default}
    facts = {
        **setting_facts(result),
        **{name: str(choice.pair) for name, choice in settings.items() if choice},
        "Rounds": f"{benchmark.rounds}, each timing every variant once",
    }
    warnings = _losses(benchmark)
    if use := _link_use(benchmark):
        link, best_gbs, link_gbs = use
        facts[link] = f"at best {rate(best_gbs)} GB/s cross the link, whose rate is {rate(link_gbs)} GB/s"
        if best_gbs < POOR_LINK_SHARE * link_gbs and not result.chosen_in_steps:
            suspects = "each GPU's NIC, congestion and routing" if link == "RDMA" else "links that are down"
            warnings.append(
                f"{link} carries {best_gbs / link_gbs:.0%} of its link rate. Small batches and few SMs explain that; "
                f"otherwise run `epautotune doctor` and look at {suspects}."
            )
    return Report(
        title=f"Benchmark of {result.transport.title}",
        verdict=" ".join(filter(None, [step_verdict(result), _verdict(benchmark)])),
        warnings=[*warnings, *fabric_warnings(benchmark.ranks, result.on_gpu), *result.notes],
        caveats=[*_estimate(benchmark), *caveats(result)],
        tables=tables,
        facts=facts,
        paste={} if benchmark.refutes_winners else paste_lines(result, None),
    )


def _verdict(benchmark: Benchmark) -> str:
    where, gain = f"At {counted(benchmark.main_point.num_tokens, 'token')}", benchmark.gain
    other, own = benchmark.reference, "given" if benchmark.result.imported_from else "tuned"
    if benchmark.recorded_us and (now := benchmark.main_point.timing("tuned", "transfer")):
        return f"{where} transfers take {duration(now.time_us)}, against {duration(benchmark.recorded_us)} recorded."
    if benchmark.result.kept_baseline:
        return f"The {other} was kept, so there is no gain over it to show."
    if gain is None:
        return f"The {own} settings were not compared with the {other}."
    change = f"{abs(gain.value):.1%} {'less' if gain.value >= 0 else 'more'} transfer time than the {other}"
    noise = ", so they cannot be told apart" * (gain.low <= 0 <= gain.high)
    return f"{where} the {own} settings take {change} (gain between {gain.low:.1%} and {gain.high:.1%}){noise}."


def _losses(benchmark: Benchmark) -> list[str]:
    def lost_to(variant: Variant, points: list[Point]) -> str:
        gains = [(point.num_tokens, point.gain(variant)) for point in points]
        return listed(f"{tokens:,}" for tokens, gain in gains if gain and gain.high < 0)

    lines, own = [], benchmark.main_point
    if benchmark.refutes_winners:
        lines.append(
            f"The winner loses to the {benchmark.reference} at the job's own {counted(own.num_tokens, 'token')}. "
            "Do not use these settings: run `epautotune tune CONFIG --force`."
        )
    if benchmark.recorded_us and benchmark.ranks and (shortfall := benchmark.shortfall(0)):
        lines.append(f"Something has changed: {shortfall}. Run `epautotune doctor` on these nodes.")
    if tokens := lost_to("all-to-all", benchmark.points):
        remedy = " If your job runs there, you may not need DeepEP." * (not benchmark.result.transport.plain)
        lines.append(f"Plain all-to-all wins at {tokens} tokens.{remedy}")
    # A winner of the steps may give up transfer time for compute.
    elsewhere = [] if benchmark.result.chosen_in_steps else [point for point in benchmark.points if point is not own]
    if tokens := lost_to(benchmark.reference, elsewhere):
        lines.append(
            f"The winner loses to the {benchmark.reference} at {tokens} tokens. If your job runs there, tune for it "
            "with [deepep] num_tokens."
        )
    return lines


def _link_use(benchmark: Benchmark) -> tuple[str, float, float] | None:
    """Return the link that limits the calls, the fastest tuned call's GB/s over it, and its rate."""
    result, links = benchmark.result, benchmark.links
    if not (links and result.workload and result.environment and result.workload.num_ranks > 1):
        return None
    nodes = result.environment.num_nodes
    link, name, peers = ("RDMA", "rdma_gbs", nodes) if nodes > 1 else ("NVLink", "nvl_gbs", result.workload.num_ranks)
    timings = [point.timing("tuned", call) for point in benchmark.points for call in CALLS]
    best_gbs = max((getattr(timing, name) or 0 for timing in timings if timing), default=0)
    link_gbs = getattr(links, name)
    # DeepEP's count includes the tokens that stay where they are, one share in `peers`.
    return (link, best_gbs * (peers - 1) / peers, link_gbs) if best_gbs and link_gbs else None


def _estimate(benchmark: Benchmark) -> list[str]:
    estimate = benchmark.estimate
    if estimate is None or benchmark.result.kept_baseline or benchmark.result.chosen_in_steps:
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
    variants = benchmark.variants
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
        for variant in benchmark.variants
        if (timing := point.timing(variant, call))
    ]
    header = ["call", "", "time", *link_labels(benchmark.result)]
    caption = "The backward of combine is a cached dispatch, and the backward of dispatch a combine."
    title = f"Each call at {counted(point.num_tokens, 'token')}"
    return Table(title, header, rows, "" if benchmark.result.is_inference else caption, 2)
