"""Turns one switch at a time, and finds the first gradient that it changes."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from epautotune.bench.runner import time_calls
from epautotune.bench.withdrawal import Guard, open_guard
from epautotune.config.schema import Config
from epautotune.measure.probe import probe_for
from epautotune.measure.routing import skewed
from epautotune.space.settings import Setting
from epautotune.state import STATE
from epautotune.training.compare import BF16_BOUNDS, FP8_BOUNDS, FP32_BOUNDS, Bounds, Difference, compare
from epautotune.training.decoder import Decoder, parameter_dtype
from epautotune.training.under_test import ModelUnderTest, Outcome, share_experts
from epautotune.training.wrapping import Units, units_of, wrapped

_BLAME_LAYER = "DeepEP is not involved, so the fault is in the layer or in torch."
_BLAME_DEEPEP = "Run again with --set deepep.backend=torch: if that passes, the fault is in DeepEP or the network."
_BLAME_SETTINGS = "Do not train with these settings: run `epautotune tune --force`, or turn off autotune and result."
_BLAME_CHECKPOINT = "Train with another [activation_checkpoint] mode."


class Check(NamedTuple):
    switch: str
    loss_scale: float
    differences: list[Difference]
    advice: str  # for a failure

    @property
    def failure(self) -> Difference | None:
        return next((difference for difference in self.differences if difference.too_large), None)


def verify(config: Config, tokens: Tensor, loss_scale: float) -> Iterator[Check]:
    """Collective, on a buffer that fits the baseline too. Ends at the first failure: later checks build on it."""
    with open_guard(config) as guard:
        failed = []
        for check in _Verifier(config, tokens, loss_scale, guard).checks():
            if check.failure:
                failed.append(check)
                break
            yield check
    yield from failed  # outside the block, as the caller stops at a failure


class _Verifier:
    def __init__(self, config: Config, tokens: Tensor, loss_scale: float, guard: Guard) -> None:
        self._config, self._scales = config, list(dict.fromkeys([1.0, loss_scale]))
        self._backend, self._winners = STATE.active()
        self._guard, self._baseline = guard, self._backend.target.untuned(config.deepep)
        self._bounds = self._choose_bounds(parameter_dtype(config, tokens.device))
        reference = ModelUnderTest(config, tokens, expert_parallel=False)
        reference.freeze_routing()
        self._expected = reference.run(1.0)
        if self._backend.group is not None:
            share_experts(self._expected, self._backend.group)
        reference.model.to("meta")  # its hooks form cycles, so dropping it would not free its memory now
        self._subject = ModelUnderTest(config, tokens, expert_parallel=True)
        self._subject.copy_routing(reference.model.moes)

    def _choose_bounds(self, dtype: torch.dtype) -> Bounds:
        if self._config.deepep.fp8:
            return FP8_BOUNDS
        return FP32_BOUNDS if self._backend.wire_dtype(dtype) == torch.float32 else BF16_BOUNDS

    def checks(self) -> Iterator[Check]:
        config, model = self._config, self._subject.model
        blame = _BLAME_LAYER if self._backend.target.transport.plain else _BLAME_DEEPEP
        with STATE.using(self._backend, self._baseline), self._guard.calling(winners=False):
            checks, self._expected = self._compare("expert-parallel against local experts", blame)
        yield from checks
        yield from self._tuned()
        mode = config.activation_checkpoint.mode
        for tried in ("selective", "full") if mode == "none" else (mode,):
            with wrapped(model, units_of(model, compiled=False), tried, ""):
                checks, _ = self._compare(f"checkpointed ({tried}) against no checkpoint", _BLAME_CHECKPOINT)
            yield from checks
        if config.compile.enable:
            for check in self._compile(units_of(model, True, config.compile.eager_modules)):
                yield check._replace(advice=self._find_eager_modules()) if check.failure else check

    def _tuned(self) -> list[Check]:
        with self._guard.calling(winners=True):
            checks, outcome = self._compare("tuned against baseline", _BLAME_SETTINGS)
        if failure := next((check.failure for check in checks if check.failure), None):
            reason = f"with its winners, {failure}"
            self._guard.withdraw(reason)  # first, as the job may not outlive more of their calls
            if wrong := self._wrong_again():
                self._guard.withdraw(reason, wrong)
        self._expected = outcome
        return checks

    def _wrong_again(self) -> list[Setting]:
        """Return the winners to blame, if they differ once more and the baseline does not."""

        def differs() -> bool:
            return any(check.failure for check in self._compare("", "")[0])

        with STATE.using(self._backend, self._baseline):
            if differs():
                return []
        if not differs():
            return []
        # A gradient does not show which op is at fault, but checked calls may.
        work, channel = self._backend.target.workload, self._guard.channel
        probe = probe_for(self._backend, skewed(work, channel.rank % work.num_ranks, 0), timed=False)
        counts = Counter(setting for _ in range(2) for setting in time_calls(probe, self._winners)[1])
        if (wrong := self._guard.repeated(counts)) or len(channel.members) > work.num_ranks:
            return wrong  # among several groups, the gradients may point at one bad node
        return [setting for setting in self._winners if setting not in self._baseline]

    def _compare(self, switch: str, advice: str) -> tuple[list[Check], Outcome]:
        """Also returns the outcome at the first scale."""
        first = self._subject.run(self._scales[0])
        outcomes = [first, *map(self._subject.run, self._scales[1:])]
        checks = [Check(switch, got.loss_scale, compare(got, self._expected, self._bounds), advice) for got in outcomes]
        return checks, first

    def _compile(self, units: Units) -> list[Check]:
        config = self._config
        with wrapped(self._subject.model, units, config.activation_checkpoint.mode, config.compile.backend):
            return self._compare("compiled against eager", "")[0]

    def _find_eager_modules(self) -> str:
        """Add the smallest module that fails when it alone is compiled, until the rest passes."""
        model, eager = self._subject.model, list(self._config.compile.eager_modules)

        def fails(units: Units) -> bool:
            return any(check.failure for check in self._compile(units))

        while True:
            eager.append(_bisect(model, units_of(model, True, eager), fails))
            if not fails(units_of(model, True, eager)):
                break
            if eager[-1] == "layers":
                return "It differs with no module compiled, too: the run is not reproducible."
        return "Keep it out of the compiler: [compile] eager_modules = [" + ", ".join(f'"{n}"' for n in eager) + "]"


def _bisect(model: Decoder, units: Units, fails: Callable[[Units], bool]) -> str:
    """The name within a block of the smallest part of `units` that fails alone, or "layers" if no part does."""
    blocks = [f"layers.{index}" for index in range(len(model.layers))]

    def parts_fail(names: list[str]) -> bool:
        wanted = (f"{block}.{name}" for block in blocks for name in names)
        return fails({name: True for name in wanted if _inside(name, units)})

    def children(name: str) -> list[str]:
        module = model.layers[0].get_submodule(name)
        return [f"{name}.{child}".lstrip(".") for child, _ in module.named_children()]

    found = ""
    suspects = list(dict.fromkeys(name.split(".", 2)[2] for name, on in units.items() if on and name not in blocks))
    suspects = children("") if any(units.get(block) for block in blocks) else suspects
    while suspects and parts_fail(suspects):
        while len(suspects) > 1:
            half = suspects[: len(suspects) // 2]
            suspects = half if parts_fail(half) else suspects[len(half) :]
        found = suspects[0]
        suspects = children(found)
    return found or "layers"


def _inside(name: str, units: Units) -> bool:
    return any(compiled and f"{name}.".startswith(f"{unit}.") for unit, compiled in units.items())
