"""From every rank's samples to a benchmark's figures."""

import math
from collections.abc import Sequence

import numpy as np

from epautotune.config.schema import Config, data_parallel_ranks
from epautotune.config.values import show
from epautotune.log import logger
from epautotune.reports.fabric import FP8_SHARE, gigabytes_per_s
from epautotune.results.benchmark import CALLS, Estimate, Point, Scope, Timing, Variant
from epautotune.results.format import Gain, Result, Traffic
from epautotune.search.judge import paired_gain
from epautotune.space.target import Workload

Rounds = dict[Scope, list[float]]  # microseconds, by round
Samples = dict[Variant, Rounds]


def token_counts(num_tokens: int) -> list[int]:
    """Return the counts from a sixteenth of `num_tokens` to twice it."""
    return sorted({max(2 * num_tokens >> halvings, 1) for halvings in range(6)})


def transfer_us(rounds: Rounds) -> list[float]:
    return [sum(calls) for calls in zip(*(rounds[call] for call in CALLS if call in rounds), strict=True)]


def point_of(workload: Workload, traffic: Traffic, ranks: Sequence[Samples]) -> Point:
    slowest: Samples = {}
    for variant, scopes in ranks[0].items():
        rounds = {scope: np.max([rank[variant][scope] for rank in ranks], axis=0).tolist() for scope in scopes}
        slowest[variant] = {**rounds, "transfer": transfer_us(rounds)}

    def timing(scope: Scope, samples: list[float]) -> Timing:
        p25_us, time_us, p75_us = np.quantile(samples, (0.25, 0.5, 0.75)).tolist()
        share = 0 if scope not in CALLS else FP8_SHARE if scope == "dispatch" and workload.fp8 else 1
        return Timing(
            time_us=time_us,
            p25_us=p25_us,
            p75_us=p75_us,
            nvl_gbs=gigabytes_per_s(share * traffic.nvl_bytes, time_us),
            rdma_gbs=gigabytes_per_s(share * traffic.rdma_bytes, time_us),
        )

    def gain(scope: Scope, samples: list[float]) -> Gain:
        value, low, high = paired_gain(slowest["tuned"][scope], samples)
        return Gain(value=value, low=low, high=high, rounds=len(samples))

    return Point(
        num_tokens=workload.num_tokens,
        traffic=traffic,
        timings={variant: {scope: timing(scope, own[scope]) for scope in own} for variant, own in slowest.items()},
        gains={
            variant: {scope: gain(scope, own[scope]) for scope in own}
            for variant, own in slowest.items()
            if variant != "tuned"
        },
    )


def estimate_of(config: Config, result: Result, point: Point, world_size: int) -> Estimate:
    """Estimate what a step saves, taking every layer of [model] n_layers for a MoE layer."""
    stages, passes = config.parallelism.pipeline_parallel_degree, config.model.n_layers
    if stages > 1:
        microbatches = config.training.local_batch_size / config.parallelism.pipeline_parallel_microbatch_size
        passes = math.ceil(passes / stages) * math.ceil(microbatches)
    batch, ranks, micro_steps = config.training.global_batch_size, None, 1
    if isinstance(batch, str):
        logger.warning("the estimate leaves out [training] global_batch_size = %s. Write a whole number", show(batch))
    elif batch > 0:
        ranks = data_parallel_ranks(config, world_size)
        micro_steps = math.ceil(batch / (config.training.local_batch_size * ranks))
    passes *= micro_steps
    tuned, baseline = point.timings["tuned"], point.timings["baseline"]
    saved_us = baseline["transfer"].time_us - tuned["transfer"].time_us
    if config.activation_checkpoint.mode == "full" and config.deepep.mode == "training":
        saved_us += sum(baseline[call].time_us - tuned[call].time_us for call in CALLS[:2])  # they run again
    saved_ms = passes * saved_us / 1e3
    tuning_s = sum(result.tuning.seconds.values()) if result.tuning else 0
    confirmed = point.gains["baseline"]["transfer"].low > 0 and saved_ms > 0
    return Estimate(
        layer_passes=passes,
        micro_steps=micro_steps,
        data_parallel_ranks=ranks,
        saved_ms_per_step=saved_ms,
        tuning_s=tuning_s or None,
        steps_to_repay=math.ceil(1e3 * tuning_s / saved_ms) if confirmed and tuning_s else None,
    )
