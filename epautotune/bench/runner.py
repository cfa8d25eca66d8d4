"""Times the winners, the baseline, the default and plain all-to-all on every rank, round by round."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from epautotune.bench.statistics import Samples, point_of, transfer_us
from epautotune.bench.withdrawal import Guard
from epautotune.cluster.placement import node_name
from epautotune.config.schema import Config
from epautotune.errors import EpautotuneError, RunError
from epautotune.log import logger
from epautotune.measure.clock import Clock
from epautotune.measure.probe import Probe, probe_for
from epautotune.measure.routing import make_routing
from epautotune.moe.layer import MoE
from epautotune.reports.report import counted
from epautotune.results.benchmark import Point, Scope, Variant
from epautotune.results.format import Choice, RankTimes, Result
from epautotune.space.settings import BufferSize, Pair, Setting
from epautotune.state import STATE
from epautotune.transports.all_to_all.backend import AllToAll
from epautotune.transports.protocol import Backend
from epautotune.transports.registry import PLAIN
from epautotune.tuning.group import describe_environment
from epautotune.workers.worker import failure_of


class Contender(NamedTuple):
    backend: Backend
    settings: Pair


def time_calls(probe: Probe, settings: Pair) -> tuple[dict[Scope, float], dict[Setting, str]]:
    """Run one checked round of a layer's calls. Return this rank's times, and what came out wrong."""
    times_us: dict[Scope, float] = {}
    wrong = {}
    for setting in settings:
        forward_us, backward_us, fault = probe.run(setting, 0, 1)
        times_us[setting.op] = forward_us[0]
        if backward_us:  # the backward of one op is the other's kernel, and takes the other's setting
            times_us["combine backward" if setting.op == "dispatch" else "dispatch backward"] = backward_us[0]
        if fault:
            wrong[setting] = f"{fault} came out wrong with {setting}"
    return times_us, wrong


@contextlib.contextmanager
def reported_as(activity: str, rank: int, remedy: str) -> Iterator[None]:
    """Report a trap, a timeout or a lost peer as a failed run, not as a bug to trace."""
    try:
        yield
    except EpautotuneError:
        raise
    except (RuntimeError, MemoryError, AssertionError) as error:
        raise RunError(f"{activity} failed on rank {rank} ({failure_of(error).cause}). {remedy}") from None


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


class Bench:
    """Times the variants after `hook.start(..., compares=True)`. Every rank makes the same calls."""

    def __init__(self, config: Config, guard: Guard, with_layer: bool) -> None:
        self._config, self._guard, self._channel = config, guard, guard.channel
        self._backend, tuned = STATE.active()
        backend, target = self._backend, self._backend.target
        plain = backend
        if not target.transport.plain:
            plain = AllToAll(
                dataclasses.replace(target, transport=PLAIN, release=""), backend.group, backend.device, BufferSize()
            )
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

    def measure(self, num_tokens: int, warmup: int, rounds: int) -> tuple[Point, list[RankTimes]] | None:
        """Time one token count. The figures are on the lead."""
        backend = self._backend
        workload = dataclasses.replace(backend.target.workload, num_tokens=num_tokens)
        routing = make_routing(workload, self._config.deepep.search, backend.group.rank() if backend.group else 0)
        # Variants that are the same thing are timed once, so that noise cannot tell them apart.
        distinct = list(dict.fromkeys(self.contenders.values()))
        probes = {one: probe_for(one, routing) for one in dict.fromkeys(contender.backend for contender in distinct)}
        if self._layer:
            self._layer.load(routing)
        samples: dict[Contender, dict[Scope, list[float]]] = {contender: {} for contender in distinct}
        wrong: dict[Contender, list[dict[Setting, str]]] = {contender: [] for contender in distinct}
        for turn in range(-warmup, rounds):
            first = turn % len(distinct)  # each goes first in turn, which cancels drift
            for contender in distinct[first:] + distinct[:first]:
                with self._guard.calling(winners=contender == self.contenders["tuned"]):
                    times_us, faults = time_calls(probes[contender.backend], contender.settings)
                    if self._layer:
                        times_us["layer"] = self._layer.time_us(contender)
                if faults:
                    wrong[contender].append(faults)
                for scope, time_us in times_us.items() if turn >= 0 else ():
                    samples[contender].setdefault(scope, []).append(time_us)
        self._refuse_wrong(num_tokens, {variant: wrong[contender] for variant, contender in self.contenders.items()})
        for pair in self._finalists:
            self._check_finalist(probes[backend], num_tokens, pair)
        own: Samples = {variant: samples[contender] for variant, contender in self.contenders.items()}
        gathered = self._channel.gather([node_name(), own])
        if not self._channel.leads:
            return None
        ranks = [
            RankTimes(rank=rank, host=host, samples_us=transfer_us(theirs["tuned"]))
            for rank, (host, theirs) in enumerate(gathered)
        ]
        everyone = [theirs for _, theirs in gathered]
        return point_of(workload, probes[backend].traffic(), everyone), ranks

    def _refuse_wrong(self, num_tokens: int, wrong: dict[Variant, list[dict[Setting, str]]]) -> None:
        """Fail on all ranks if a call came out wrong on any. `wrong` has this rank's wrong rounds."""
        own = {variant: next(iter(rounds[0].values())) for variant, rounds in wrong.items() if rounds}
        found: dict[Variant, str] = {}
        for rank, theirs in enumerate(self._channel.all_gather(own)):
            for variant, fault in theirs.items():
                found.setdefault(variant, f"at {num_tokens} tokens, on rank {rank}, {fault}")
        if "tuned" in found:
            repeated = self._guard.repeated(Counter(setting for faults in wrong["tuned"] for setting in faults))
            self._guard.withdraw(found["tuned"], [] if "baseline" in found else repeated)
        for variant in self.contenders:
            if variant in found:
                raise RunError(f"{found[variant]} ({variant}). Do not use these settings.")

    def _check_finalist(self, probe: Probe, num_tokens: int, pair: Pair) -> None:
        """Check settings that the job's steps may choose. Two rounds, as a ban takes two wrong ones."""
        with self._guard.calling(winners=True):
            rounds = [time_calls(probe, pair)[1] for _ in range(2)]
        own = next((fault for faults in rounds for fault in faults.values()), None)
        for rank, fault in enumerate(self._channel.all_gather(own)):
            if fault:
                reason = f"at {num_tokens} tokens, on rank {rank}, {fault}"
                counts = Counter(setting for faults in rounds for setting in faults)
                self._guard.withdraw(reason, self._guard.repeated(counts, pair))
                raise RunError(f"{reason} (a finalist). Do not use these settings.")

    def sweep(self, token_counts: Sequence[int], rounds: int) -> list[tuple[Point, list[RankTimes]]]:
        measured = []
        for index, num_tokens in enumerate(token_counts, 1):
            if self._channel.leads:
                logger.info("benchmark %d of %d: %s", index, len(token_counts), counted(num_tokens, "token"))
            measured.append(self.measure(num_tokens, max(self._config.deepep.autotune_warmup // 2, 1), rounds))
        return [figures for figures in measured if figures]
