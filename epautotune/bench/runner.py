"""Times the winners, the baseline, the default and plain all-to-all on every rank, and works out the figures."""

import datetime
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from epautotune import hook
from epautotune.bench.withdrawal import Guard, open_guard
from epautotune.cluster.placement import node_name
from epautotune.config.schema import Config, data_parallel_ranks, is_disabled, tokens_per_call
from epautotune.config.values import show
from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.measure.probe import Clock, Probe, probe_for
from epautotune.measure.routing import make_routing
from epautotune.moe.layer import MoE
from epautotune.reports.fabric import FP8_SHARE, gigabytes_per_s
from epautotune.reports.report import counted
from epautotune.results.benchmark import CALLS, Benchmark, Estimate, Point, Scope, Timing, Variant
from epautotune.results.fit import is_same_shape
from epautotune.results.format import FORMAT, Choice, Gain, RankTimes, Result, Traffic
from epautotune.search.problem import paired_gain
from epautotune.space.settings import BufferSize, Pair, Setting
from epautotune.space.target import Workload
from epautotune.state import STATE
from epautotune.transports.all_to_all.backend import AllToAll
from epautotune.transports.protocol import Backend
from epautotune.transports.registry import PLAIN
from epautotune.tuning.group import describe_environment

Rounds = dict[Scope, list[float]]  # microseconds, by round
Samples = dict[Variant, Rounds]
Faults = list[tuple[Setting, str]]  # an entry for each round in which a setting came out wrong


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
            one: {scope: gain(scope, own[scope]) for scope in own} for one, own in slowest.items() if one != "tuned"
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


def recorded_us(result: Result, workload: Workload, traffic: Traffic) -> float | None:
    """Return what a step winner's transfers should take, allowing for a routing that moves more than the job's did."""
    if not (result.chosen_in_steps and result.time_us and is_same_shape(result, workload)):
        return None
    then = result.traffic or traffic
    links = (traffic.nvl_bytes, then.nvl_bytes), (traffic.rdma_bytes, then.rdma_bytes)
    return result.time_us * max([1, *(now / before for now, before in links if before)])


class Contender(NamedTuple):
    backend: Backend
    settings: Pair


def time_calls(probe: Probe, settings: Pair) -> tuple[dict[Scope, float], Faults]:
    """Run one checked round of a layer's calls. Return this rank's times, and what came out wrong."""
    times_us: dict[Scope, float] = {}
    wrong = []
    for setting in settings:
        forward_us, backward_us, fault = probe.run(setting, 0, 1)
        times_us[setting.op] = forward_us[0]
        if backward_us:  # the backward of one op is the other's kernel, and takes the other's setting
            times_us["combine backward" if setting.op == "dispatch" else "dispatch backward"] = backward_us[0]
        if fault:
            wrong.append((setting, f"{fault} came out wrong with {setting}"))
    return times_us, wrong


class _LayerTimer:
    def __init__(self, backend: Backend) -> None:
        self._work, self._device = backend.target.workload, backend.device
        self._dtype = getattr(torch, self._work.dtype)
        self._clock = Clock(backend.group, backend.device)
        with torch.device(backend.device):
            self._layer = MoE().to(self._dtype)

    def load(self, routing: np.ndarray) -> None:
        """Replace the choice of the router, which still runs, so that the layer moves what the bare calls move."""
        self._layer.router.frozen_idx = torch.from_numpy(routing).to(self._device)
        self._x, self._grad = torch.randn(2, len(routing), self._work.hidden, dtype=self._dtype, device=self._device)

    def time_us(self, contender: Contender) -> float:
        with STATE.using(*contender), torch.set_grad_enabled(self._work.mode != "inference"):
            _, reading = self._clock.time(self._pass)
        contender.backend.settle()
        self._layer.zero_grad()
        return reading()

    def _pass(self) -> None:
        y = self._layer(self._x.detach().requires_grad_())
        if torch.is_grad_enabled():
            y.backward(self._grad)


class _Bench:
    """Times the variants after `hook.start(..., compares=True)`. Every rank makes the same calls."""

    def __init__(self, config: Config, guard: Guard, with_layer: bool) -> None:
        self._config, self._guard, self._channel = config, guard, guard.channel
        self._backend, tuned = STATE.active()
        backend, target = self._backend, self._backend.target
        plain = backend
        if not target.transport.plain:
            plain = AllToAll(replace(target, transport=PLAIN, release=""), backend.group, backend.device, BufferSize())
        self.contenders: dict[Variant, Contender] = {
            "tuned": Contender(backend, tuned),
            "baseline": Contender(backend, target.untuned(config.deepep)),
            "default": Contender(backend, target.default(config.deepep)),
            "all-to-all": Contender(plain, plain.target.default()),
        }
        untried = STATE.result.untried[1:] if STATE.result else []
        self._finalists = [pair for pair in untried if pair != tuned]
        self._layer = _LayerTimer(backend) if with_layer else None

    def in_this_job(self, result: Result) -> Result:
        """Return the result with this job's shape and machine, as it may state others or none."""
        target, device = self._backend.target, self._backend.device
        here: dict[str, object] = {
            "workload": target.workload,
            "environment": describe_environment(target, device, self._config),
            "baseline_source": "config" if target.baseline else "default",
        }
        stored = {choice.pair: choice for choice in (result.default, result.baseline) if choice}
        for variant in ("baseline", "default"):
            pair = self.contenders[variant].settings
            here[variant] = stored.get(pair) or Choice.of(target, pair, {})
        if result.reference and result.reference.pair != self.contenders["baseline"].settings:
            here["gain"] = None  # it was over another baseline
        return result.model_copy(update=here)

    def measure(self, num_tokens: int, rounds: int) -> tuple[Point, list[RankTimes]] | None:
        """Time one token count. The figures are on the lead."""
        backend = self._backend
        workload = replace(backend.target.workload, num_tokens=num_tokens)
        routing = make_routing(workload, self._config.deepep.search, backend.group.rank() if backend.group else 0)
        # Variants that are the same thing are timed once, so that noise cannot tell them apart.
        distinct = list(dict.fromkeys(self.contenders.values()))
        probes = {one: probe_for(one, routing) for one in dict.fromkeys(contender.backend for contender in distinct)}
        if self._layer:
            self._layer.load(routing)
        samples: dict[Contender, dict[Scope, list[float]]] = {contender: {} for contender in distinct}
        wrong: dict[Contender, Faults] = {contender: [] for contender in distinct}
        for turn in range(-max(self._config.deepep.autotune_warmup // 2, 1), rounds):
            first = turn % len(distinct)  # each goes first in turn, which cancels drift
            for contender in distinct[first:] + distinct[:first]:
                with self._guard.calling(winners=contender == self.contenders["tuned"]):
                    times_us, faults = time_calls(probes[contender.backend], contender.settings)
                    if self._layer:
                        times_us["layer"] = self._layer.time_us(contender)
                wrong[contender] += faults
                for scope, time_us in times_us.items() if turn >= 0 else ():
                    samples[contender].setdefault(scope, []).append(time_us)
        self._refuse_wrong(num_tokens, {variant: wrong[contender] for variant, contender in self.contenders.items()})
        for pair in self._finalists:  # which the job's steps may choose. Two rounds, as a ban takes two wrong ones
            with self._guard.calling(winners=True):
                faults = [fault for _ in range(2) for fault in time_calls(probes[backend], pair)[1]]
            self._refuse_wrong(num_tokens, {"a finalist": faults}, pair)
        own: Samples = {variant: samples[contender] for variant, contender in self.contenders.items()}
        gathered = self._channel.gather([node_name(), own])
        if not self._channel.leads:
            return None
        ranks = [
            RankTimes(rank=rank, host=host, samples_us=transfer_us(theirs["tuned"]))
            for rank, (host, theirs) in enumerate(gathered)
        ]
        return point_of(workload, probes[backend].traffic(), [theirs for _, theirs in gathered]), ranks

    def _refuse_wrong(self, num_tokens: int, wrong: dict[str, Faults], pair: Pair | None = None) -> None:
        """Fail on all ranks if a call came out wrong on any. The first of `wrong` is `pair`, or else the winners."""
        own = {name: faults[0][1] for name, faults in wrong.items() if faults}
        found: dict[str, str] = {}
        for rank, theirs in enumerate(self._channel.all_gather(own)):
            for name, fault in theirs.items():
                found.setdefault(name, f"at {num_tokens} tokens, on rank {rank}, {fault}")
        if (ours := next(iter(wrong))) in found:
            repeated = self._guard.repeated(Counter(setting for setting, _ in wrong[ours]), pair)
            self._guard.withdraw(found[ours], [] if "baseline" in found else repeated)
        if first := next((name for name in wrong if name in found), None):
            raise RunError(f"{found[first]} ({first}). Do not use these settings.")


def benchmark(config: Config, tokens: Sequence[int], rounds: int, with_layer: bool) -> Benchmark | None:
    """Tune unless there are winners, and time them at the config's token count and at `tokens`.

    Collective, and the benchmark is on the lead. Winners that prove wrong or slower are withdrawn.
    """
    num_tokens = config.deepep.num_tokens or tokens_per_call(config)
    counts = sorted({num_tokens, *(tokens or token_counts(num_tokens))})
    result = hook.start(config, compares=True, capacity=max(counts[-1], config.deepep.max_tokens or 0))
    if is_disabled():
        raise RunError("EPAUTOTUNE_DISABLE is set, so there is no winner to time. Unset it for this command.")
    if result.source == "default":
        raise RunError(" ".join(["tuning gave no winner to time.", *result.notes]))
    with open_guard(config) as guard:
        bench, measured, found = _Bench(config, guard, with_layer), {}, None
        for index, count in enumerate(counts, 1):
            if guard.channel.leads:
                logger.info("benchmark %d of %d: %s", index, len(counts), counted(count, "token"))
            if figures := bench.measure(count, rounds):
                measured[count] = figures
        if measured:
            point, ranks = measured[num_tokens]
            found = Benchmark(
                format=FORMAT,
                kind="benchmark",
                created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
                result=bench.in_this_job(result),
                num_tokens=num_tokens,
                rounds=rounds,
                points=[point for point, _ in measured.values()],
                estimate=estimate_of(config, result, point, len(guard.channel.members)),
                recorded_us=recorded_us(result, STATE.active()[0].target.workload, point.traffic),
                ranks=ranks,
            )
        if guard.channel.broadcast(found and found.refutes_winners):
            guard.withdraw(f"its winners are slower than the baseline at {num_tokens} tokens")
    return found
