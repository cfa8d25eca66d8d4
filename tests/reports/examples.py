"""Made-up results for the report tests."""

import io
import random

from rich.console import Console

from epautotune.live.selector import with_choice
from epautotune.reports.terminal import print_report
from epautotune.results.benchmark import CALLS, Benchmark
from epautotune.results.format import RankTimes, Result, Steps

HOSTILE = "[red]<script>alert(1)</script>\x1b]0;title\x07 $\\frac$ :smile: \u202e\"'&"


def knobs(num_sms, nvl_chunk, rdma_chunk):
    return {"num_sms": num_sms, "nvl_chunk": nvl_chunk, "nvl_buffer": 288, "rdma_chunk": rdma_chunk, "rdma_buffer": 128}


def rank_times(lags_us, per_host=8, base_us=1000, noise=0.01, samples=12, seed=0):
    rng = random.Random(seed)
    return [
        RankTimes(
            rank=rank,
            host=f"node{rank // per_host}",
            samples_us=[base_us * rng.lognormvariate(0, noise) + lag_us for _ in range(samples)],
        )
        for rank, lag_us in enumerate(lags_us)
    ]


def workload(**changes):
    return {"hidden": 2048, "num_experts": 64, "top_k": 6, "num_tokens": 4096, "num_ranks": 16} | changes


def minimal_result(backend="deepep-v1"):
    winner = knobs(24, 8, 12) if backend == "deepep-v1" else {"num_sms": 24}
    return Result(format=1, backend=backend, dispatch=winner, combine=winner)


def full_result(**changes):
    def timed(dispatch, combine, dispatch_us, combine_us):
        times = {"dispatch_us": dispatch_us, "combine_us": combine_us, "time_us": dispatch_us + combine_us}
        return dict(dispatch=dispatch, combine=combine, **times, buffer_bytes=dispatch["num_sms"] * 2**23)

    winner = timed(knobs(32, 16, 12), knobs(32, 2, 16), 1000, 2000)
    default = timed(knobs(20, 36, 20), knobs(20, 4, 12), 1600, 2400)
    trials = [
        dict(op=op, **knobs(num_sms, nvl, rdma), status="ok", time_us=32_000 / num_sms + 9 * abs(nvl - best) + rdma)
        for op, chunks, best in (("dispatch", (8, 16, 36), 16), ("combine", (1, 2, 4), 2))
        for num_sms in (20, 32)
        for nvl in chunks
        for rdma in (12, 16, 20)
    ]
    trials.append(dict(op="dispatch", **knobs(32, 44, 12), status="hang", cause="no answer in 30 s"))
    fields = dict(
        format=1,
        backend="deepep-v1",
        source="tuned",
        **winner,
        default=default,
        workload=workload(),
        environment={"gpu": "Example GPU", "device": "cuda", "num_nodes": 2, "release": "1"},
        num_qps_per_rank=32,
        gain={"value": 0.25, "low": 0.22, "high": 0.28, "rounds": 12},
        traffic={"nvl_bytes": 100_000_000, "rdma_bytes": 20_000_000},
        tuning={
            "strategy": "adaptive",
            "candidates": 37,
            "calls": 900,
            "restarts": 1,
            "seconds": {"start-up": 4, "search": 26},
        },
        sm_curve=[timed(knobs(20, 16, 12), knobs(20, 2, 16), 1500, 2200), winner],
        ranks=rank_times([0] * 16),
        trials=trials,
    )
    return Result.model_validate(fields | changes)


def shown(report):
    """The report as a pipe of 80 columns gets it."""
    console = Console(file=io.StringIO(), width=80)
    print_report(report, console)
    return console.file.getvalue()


def benchmark(times_us=None, **changes):
    """`times_us` maps a token count to one call's time when tuned, by default and with plain all-to-all."""

    def timings(time_us):
        call = {"time_us": time_us, "p25_us": 0.99 * time_us, "p75_us": 1.01 * time_us, "rdma_gbs": 20_000 / time_us}
        whole = {"time_us": 4 * time_us, "p25_us": 3.9 * time_us, "p75_us": 4.1 * time_us}
        return {**dict.fromkeys(CALLS, call), "transfer": whole, "layer": whole}

    def gain(tuned_us, other_us):
        value = 1 - tuned_us / other_us
        return {"transfer": {"value": value, "low": value - 0.02, "high": value + 0.02}}

    points = [
        {
            "num_tokens": num_tokens,
            "traffic": {"nvl_bytes": 100_000_000, "rdma_bytes": 20_000_000},
            "timings": dict(zip(("tuned", "default", "all-to-all"), map(timings, times), strict=True)),
            "gains": {"default": gain(times[0], times[1]), "all-to-all": gain(times[0], times[2])},
        }
        for num_tokens, times in (times_us or {2048: (300, 400, 900), 4096: (500, 800, 2000)}).items()
    ]
    fields = {"format": 1, "kind": "benchmark", "result": full_result(), "num_tokens": 4096, "rounds": 10}
    return Benchmark.model_validate(fields | {"points": points, "ranks": rank_times([0] * 16)} | changes)


def untried_result():
    """Its finalists have 20 SMs (the baseline), 12, and 32 (the transfer pick)."""
    result = full_result().model_dump()
    few = {"dispatch": knobs(12, 16, 12), "combine": knobs(12, 2, 16), "time_us": 5000}
    return full_result(baseline=result["default"], finalists=[result["default"], few, result["sm_curve"][1]])


def step_result(winner=1, **changes):
    """By default the finalist with the slowest transfers has won."""
    points = [
        {"num_sms": 20, "steps": 9, "step_s": 2.0},
        {"num_sms": 12, "steps": 9, "step_s": 1.9, "gain": 0.05, "low": 0.04, "high": 0.06},
        {"num_sms": 32, "steps": 2, "step_s": 2.2, "gain": -0.1, "low": -0.15, "high": -0.05},
    ]
    gain = {"value": 0.05, "low": 0.04, "high": 0.06} if winner else None
    fields = {"final": True, "count": 24, "step_s": points[winner]["step_s"], "baseline_step_s": 2.0, "gain": gain}
    steps = Steps.model_validate(fields | {"transfer_share": 0.2, "points": points} | changes)
    return with_choice(untried_result(), winner, steps)
