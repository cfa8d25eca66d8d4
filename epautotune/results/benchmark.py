"""The benchmark file."""

import itertools
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from epautotune.results.format import Duration, Gain, RankTimes, Record, Result, Traffic

Variant = Literal["tuned", "baseline", "default", "all-to-all"]
Call = Literal["dispatch", "combine", "combine backward", "dispatch backward"]
Scope = Call | Literal["transfer", "layer"]  # the calls' sum; the whole MoE layer, experts included
CALLS: tuple[Call, ...] = get_args(Call)
DRIFT = 0.1  # by which two runs on a healthy machine are allowed to differ

Rate = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[int, Field(gt=0, lt=2**63)]
VariantKey = Annotated[Variant, BeforeValidator(str.lower)]
ScopeKey = Annotated[Scope, BeforeValidator(str.lower)]


class Timing(Record):
    """The median and quartiles over rounds of the slowest rank's time."""

    time_us: Duration
    p25_us: Duration
    p75_us: Duration
    nvl_gbs: Rate | None = None
    rdma_gbs: Rate | None = None


class Point(Record):
    num_tokens: Count
    traffic: Traffic
    timings: dict[VariantKey, dict[ScopeKey, Timing]]
    gains: dict[VariantKey, dict[ScopeKey, Gain]]  # of the tuned settings over each other variant

    def timing(self, variant: Variant, scope: Scope) -> Timing | None:
        return self.timings.get(variant, {}).get(scope)

    def gain(self, against: Variant, scope: Scope = "transfer") -> Gain | None:
        return self.gains.get(against, {}).get(scope)


class Estimate(Record):
    """Worked out from the calls' times, as if none of them overlapped with compute. No step was timed."""

    layer_passes: Count  # through a MoE layer, per step and rank
    micro_steps: Count = 1  # of gradient accumulation, which `layer_passes` includes
    data_parallel_ranks: Count | None = None  # that share the global batch
    saved_ms_per_step: float
    tuning_s: Duration | None = None
    steps_to_repay: Count | None = None


class Links(Record):
    """One GPU's link rates in one direction, where they could be read."""

    nvl_gbs: Rate | None = None
    rdma_gbs: Rate | None = None


class Benchmark(Record):
    format: int
    kind: Literal["benchmark"]
    created: str | None = None
    result: Result  # its workload, environment, baseline and default are this run's
    num_tokens: Count  # the config's
    rounds: Count
    points: Annotated[list[Point], Field(min_length=1)]
    estimate: Estimate | None = None
    recorded_us: Duration | None = None  # a step winner's transfer time when it was tuned, if that was on this shape
    links: Links | None = None
    ranks: list[RankTimes] = Field(default_factory=list)  # the tuned settings at the config's token count

    @property
    def main_point(self) -> Point:
        return min(self.points, key=lambda point: abs(point.num_tokens - self.num_tokens))

    @property
    def reference(self) -> Variant:
        """The variant that the job would run untuned: the baseline, or the default if that is the same."""
        baseline, default = self.result.baseline, self.result.default
        differs = baseline and (default is None or baseline.pair != default.pair)
        return "baseline" if differs and "baseline" in self.main_point.timings else "default"

    @property
    def variants(self) -> list[Variant]:
        """The variants that differ. The tuned settings may be the baseline or the default, and that all-to-all."""
        result, own = self.result, self.reference == "baseline"
        same_as_default = own and result.default and result.default.pair == result.pair
        differs = (not result.kept_baseline, own, not same_as_default, not result.transport.plain)
        return list(itertools.compress(get_args(Variant), differs))

    @property
    def gain(self) -> Gain | None:
        """The transfer time saved against the baseline, at the config's token count."""
        return self.main_point.gain(self.reference)

    @property
    def refutes_winners(self) -> bool:
        """True if the winners are slower than the baseline beyond noise, in the measure that they were picked for."""
        if self.result.shared_gpu or (self.result.tuning and self.result.tuning.objective == "overlap"):
            return False
        return bool(self.gain and self.gain.high < 0) and not self.result.chosen_in_steps

    def shortfall(self, least: float) -> str:
        """Say why the winners miss a gain of `least`. A step winner need only keep its own time, within as much."""
        if not self.result.chosen_in_steps:
            gain = self.gain.value if self.gain else 0
            return f"the gain over the baseline is {gain:.2%}" * (gain < least)
        # Not the sum of each call's slowest rank, which is more than a tune records. Interference only slows a round.
        rounds_us = sorted(map(max, zip(*(rank.samples_us for rank in self.ranks), strict=False)))
        if not (self.recorded_us and rounds_us):
            return "the step winner has no recorded time on this shape to be judged by. Leave CONFIG out"
        excess = rounds_us[len(rounds_us) // 4] / self.recorded_us - 1
        return f"the step winner's transfers take {excess:.0%} longer than recorded" * (excess > max(abs(least), DRIFT))


def result_of(record: Result | Benchmark) -> Result:
    return record.result if isinstance(record, Benchmark) else record
