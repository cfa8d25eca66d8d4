"""The benchmark file."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from epautotune.results.format import Duration, Gain, RankTimes, Record, Result, Traffic

Variant = Literal["tuned", "default", "all-to-all"]
Call = Literal["dispatch", "combine", "combine backward", "dispatch backward"]
Scope = Call | Literal["transfer", "layer"]  # the calls' sum; the whole MoE layer, experts included
VARIANTS: tuple[Variant, ...] = get_args(Variant)
CALLS: tuple[Call, ...] = get_args(Call)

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
    result: Result  # its workload, environment and default are this run's
    num_tokens: Count  # the config's
    rounds: Count
    points: Annotated[list[Point], Field(min_length=1)]
    estimate: Estimate | None = None
    links: Links | None = None
    ranks: list[RankTimes] = Field(default_factory=list)  # the tuned settings at the config's token count

    @property
    def main_point(self) -> Point:
        return min(self.points, key=lambda point: abs(point.num_tokens - self.num_tokens))
