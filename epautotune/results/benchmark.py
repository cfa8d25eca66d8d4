"""The benchmark file."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from epautotune.results.format import Duration, Gain, RankTimes, Record, Result, Traffic

Variant = Literal["tuned", "baseline", "default", "all-to-all"]
Call = Literal["dispatch", "combine", "combine backward", "dispatch backward"]
Scope = Call | Literal["transfer", "layer"]  # the calls' sum; the whole MoE layer, experts included
VARIANTS: tuple[Variant, ...] = ("tuned", "default", "all-to-all")  # in every file; older ones lack the baseline
CALLS: tuple[Call, ...] = get_args(Call)

Rate = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[int, Field(gt=0, lt=2**63)]
VariantKey = Annotated[Variant, BeforeValidator(str.lower)]
ScopeKey = Annotated[Scope, BeforeValidator(str.lower)]


def chosen_in_steps(result: Result) -> bool:
    """Tell whether the winner won by the job's step time, which it may do with slower transfers."""
    return bool(result.steps and result.steps.gain)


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
    def gain(self) -> Gain | None:
        """The transfer time saved against the baseline, at the config's token count."""
        return self.main_point.gain(self.reference)

    @property
    def refutes_winners(self) -> bool:
        """True if the winners are slower than the baseline beyond noise, in the measure that they were picked for."""
        tuning, environment = self.result.tuning, self.result.environment
        if (tuning and tuning.objective == "overlap") or (environment and environment.shared_gpu):
            return False
        return bool(self.gain and self.gain.high < 0) and not chosen_in_steps(self.result)
