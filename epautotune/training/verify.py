"""Compares a model's loss and gradients with plainer ways of computing them, turning one switch at a time."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from epautotune.bench.runner import time_calls
from epautotune.bench.withdrawal import Guard, open_guard
from epautotune.config.schema import Config
from epautotune.measure.probe import probe_for
from epautotune.measure.routing import skewed
from epautotune.moe import fp8
from epautotune.moe.exchange import dispatch
from epautotune.moe.layer import MoE
from epautotune.space.settings import Setting
from epautotune.state import STATE
from epautotune.training.decoder import Decoder, Units, is_expert, parameter_dtype, units_of, wrapped

Outcome = dict[str, Tensor]  # every gradient in the order of the backward pass, and then the loss

_BLAME_LAYER = "DeepEP is not involved, so the fault is in the layer or in torch."
_BLAME_DEEPEP = "Run again with --set deepep.backend=torch: if that passes, the fault is in DeepEP or the network."
_BLAME_SETTINGS = "Do not train with these settings: run `epautotune tune --force`, or turn off autotune and result."
_BLAME_CHECKPOINT = "Train with another [activation_checkpoint] mode."
# Relative errors that rounding stays below, by what is compared.
_FP32_BOUNDS = {"loss": 1e-5, "parameter": 2e-4, "local expert": 2e-4, "token": 2e-4}
_BF16_BOUNDS = {"loss": 2e-3, "parameter": 0.05, "local expert": 0.05, "token": 0.15}
_FP8_BOUNDS = {"loss": 2e-3, "parameter": 0.1, "local expert": 0.1, "token": 0.25}
_IN_PARTS = ("local expert", "token")


def _kind(name: str) -> str:
    if name == "loss":
        return name
    return "token" if ".moe.dispatch." in name else "local expert" if is_expert(name) else "parameter"


class Difference(NamedTuple):
    name: str
    error: float  # infinite for a value that is not finite
    bound: float
    rank: int
    part: int  # the index of the worst token or local expert

    def __str__(self) -> str:
        what = "the loss" if self.name == "loss" else f"the gradient of {self.name}"
        where = f"rank {self.rank}" + (f", {_kind(self.name)} {self.part}" if _kind(self.name) in _IN_PARTS else "")
        if math.isinf(self.error):
            return f"{what} is not finite ({where})"
        return f"{what} is off by {self.error:.2g} ({where}; the bound is {self.bound:g})"


class Check(NamedTuple):
    switch: str
    loss_scale: float
    differences: list[Difference]
    advice: str  # for a failure

    @property
    def failure(self) -> Difference | None:
        return next((difference for difference in self.differences if difference.error > difference.bound), None)

    def __str__(self) -> str:
        heading, loss = f"{self.switch}, loss scale {self.loss_scale:g}", self.differences[-1]
        if self.failure:
            forward = " The loss differs too, so the cause lies in the forward pass." * (loss.error > loss.bound)
            return f"{heading}: {self.failure}.{forward} {self.advice}"
        worst = max(self.differences, key=lambda difference: difference.error / difference.bound)
        found = f"largest error {worst.error:.2g} in {worst.name} (the bound is {worst.bound:g})"
        return f"{heading}: {found if worst.error else 'identical'}"


def _plain_forward(moe: MoE, tap: "_Tap", with_fp8: bool, x: Tensor) -> Tensor:
    """Run a layer that holds every expert the plain way, as the yardstick for expert parallelism."""
    tokens = x.reshape(-1, moe.dim)
    topk_idx, topk_weights = moe.router(tokens, moe.expert_bias)
    rows, topk_weights = tokens + tap.x, topk_weights + tap.topk_weights
    if with_fp8:
        rows = fp8.dequantize(*fp8.quantize(rows.detach()), rows.dtype) + (rows - rows.detach())
    experts, wide = moe.experts, rows.float()  # so that a token's gradients from its experts are summed in FP32
    parameters = (experts.w1, experts.b1, experts.w3, experts.b3, experts.w2, experts.b2)
    by_expert = ([None] * len(experts.held) if parameter is None else parameter.unbind() for parameter in parameters)
    y = torch.zeros_like(wide)
    for expert, (w1, b1, w3, b3, w2, b2) in enumerate(zip(*by_expert, strict=True)):
        token, slot = torch.where(topk_idx == expert)
        score = topk_weights[token, slot, None]
        rows = (wide[token] * score if experts.score_before_experts else wide[token]).to(x.dtype)
        out = F.linear(F.silu(F.linear(rows, w1, b1)) * F.linear(rows, w3, b3), w2, b2).float()
        y.index_add_(0, token, out if experts.score_before_experts else out * score)
    return (y.to(x.dtype) + (moe.shared_experts(tokens) if moe.shared_experts else 0)).view(x.shape)


class _Tap(NamedTuple):
    """Zeros that are added to the inputs of a dispatch, and so collect each token's gradient.

    One wrong row in thousands hardly moves a parameter's gradient, but it stands out here.
    """

    x: Tensor
    topk_weights: Tensor

    def dispatch(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int) -> Any:
        return dispatch(x + self.x, topk_idx, topk_weights + self.topk_weights, num_experts)


class _ModelUnderTest:
    """A model with one batch."""

    def __init__(self, config: Config, tokens: Tensor, expert_parallel: bool) -> None:
        """Without `expert_parallel`, the plain reference. The seed gives both the same weights."""
        self._tokens, dtype = tokens, parameter_dtype(config, tokens.device)
        torch.manual_seed(config.training.seed)
        with tokens.device:
            self.model = Decoder(config, expert_parallel, place=lambda block: block.to(dtype)).to(dtype)
        leaves: dict[str, Tensor] = {}
        for name, parameter in self.model.named_parameters():
            leaves[name] = parameter
            if (layer := name.removesuffix(".router.gate.weight")) == name:
                continue
            if config.model.top_k == 1 and config.model.route_norm:
                del leaves[name]  # every weight is 1, and the gradient is rounding noise
            moe: Any = self.model.get_submodule(layer)
            zeros = functools.partial(torch.zeros, tokens[:, 1:].numel(), device=tokens.device, requires_grad=True)
            tap = _Tap(zeros(config.model.dim, dtype=dtype), zeros(config.model.top_k, dtype=torch.float32))
            leaves |= {f"{layer}.dispatch.{field}": leaf for field, leaf in tap._asdict().items()}
            if expert_parallel:
                moe._dispatch = tap.dispatch
            else:
                moe.forward = functools.partial(_plain_forward, moe, tap, config.deepep.fp8)
        self._leaves = dict(reversed(leaves.items()))

    def run(self, loss_scale: float) -> Outcome:
        loss = self.model(self._tokens)
        (loss * loss_scale).backward()
        grads = {}
        for name, leaf in self._leaves.items():
            grads[name], leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad / loss_scale, None
        return {**grads, "loss": loss.detach()}


def _share_experts(outcome: Outcome, group: dist.ProcessGroup) -> None:
    """Reduce the reference's expert gradients to this rank's experts, summed over the tokens of the whole group."""
    for name in filter(is_expert, outcome):
        for owner, part in zip(dist.get_process_group_ranks(group), outcome[name].chunk(group.size()), strict=True):
            total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            dist.reduce(total, owner, group=group)
            if owner == dist.get_rank():
                outcome[name] = total


def _differences(got: Outcome, expected: Outcome, bounds: dict[str, float]) -> list[Difference]:
    """Return the worst error of each entry over all ranks, so that every rank reaches the same verdict. Collective."""
    mine = torch.stack([_worst(name, got[name].float(), expected[name]) for name in got])
    table = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(table, mine)
    differences = []
    for name, by_rank in zip(got, torch.stack(table, 1).tolist(), strict=True):
        rank, (error, index) = max(enumerate(by_rank), key=lambda entry: entry[1][0])
        differences.append(Difference(name, error, bounds[_kind(name)], rank, int(index)))
    return differences


def _worst(name: str, got: Tensor, expected: Tensor) -> Tensor:
    """The largest relative L2 error of a token, of an expert or of the whole, and its index."""
    parts = len(got) if _kind(name) in _IN_PARTS else 1
    expected = expected.float().reshape(parts, -1)
    sizes, gaps = expected.norm(dim=1), (got.reshape(parts, -1) - expected).norm(dim=1)
    # A part that is small by cancellation has the rounding errors of a typical one.
    typical = sizes.square().mean().sqrt()
    errors = torch.where(gaps == 0, 0, gaps / torch.maximum(sizes, typical).clamp(min=1e-30))
    error, index = errors.nan_to_num(math.inf, math.inf).max(0)
    return torch.stack([error, index.float()])


def verify(config: Config, tokens: Tensor, loss_scale: float) -> Iterator[Check]:
    """Collective, on a buffer that fits the baseline too. Ends at the first failure: later checks build on it."""
    with open_guard(config) as guard:
        for check in _Verifier(config, tokens, loss_scale, guard).checks():
            if check.failure:
                break
            yield check
    if check.failure:
        yield check  # outside the block, as the caller stops at a failure


class _Verifier:
    def __init__(self, config: Config, tokens: Tensor, loss_scale: float, guard: Guard) -> None:
        self._config, self._scales = config, list(dict.fromkeys([1.0, loss_scale]))
        self._backend, self._winners = STATE.active()
        self._guard, self._baseline = guard, self._backend.target.untuned(config.deepep)
        exact = self._backend.wire_dtype(parameter_dtype(config, tokens.device)) == torch.float32
        self._bounds = _FP8_BOUNDS if config.deepep.fp8 else _FP32_BOUNDS if exact else _BF16_BOUNDS
        reference = _ModelUnderTest(config, tokens, expert_parallel=False)
        chosen: list[Tensor] = []  # so that rounding cannot send a token to other experts later
        for moe in reference.model.moes:
            moe.router.register_forward_hook(lambda _router, _inputs, outputs: chosen.append(outputs[0]))
        self._expected = reference.run(1.0)
        if self._backend.group is not None:
            _share_experts(self._expected, self._backend.group)
        reference.model.to("meta")  # its hooks form cycles, so dropping it would not free its memory now
        self._subject = _ModelUnderTest(config, tokens, expert_parallel=True)
        for moe, topk_idx in zip(self._subject.model.moes, chosen, strict=True):
            moe.router.frozen_idx = topk_idx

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
        if failure := _failure(checks):
            reason = f"with its winners, {failure}"
            self._guard.withdraw(reason)  # first, as the job may not outlive more of their calls
            if wrong := self._wrong_again():
                self._guard.withdraw(reason, wrong)
        self._expected = outcome
        return checks

    def _wrong_again(self) -> list[Setting]:
        """Return the winners to blame, if they differ once more and the baseline does not."""
        with STATE.using(self._backend, self._baseline):
            if _failure(self._compare()[0]):
                return []
        if not _failure(self._compare()[0]):
            return []
        # A gradient does not show which op is at fault, but checked calls may.
        work, channel = self._backend.target.workload, self._guard.channel
        probe = probe_for(self._backend, skewed(work, channel.rank % work.num_ranks, 0), timed=False)
        counts = Counter(setting for _ in range(2) for setting, _ in time_calls(probe, self._winners)[1])
        if (wrong := self._guard.repeated(counts)) or len(channel.members) > work.num_ranks:
            return wrong  # among several groups, the gradients may point at one bad node
        return [setting for setting in self._winners if setting not in self._baseline]

    def _compare(self, switch: str = "", advice: str = "") -> tuple[list[Check], Outcome]:
        """Return a check at each loss scale, and the outcome at 1."""
        outcomes = {scale: self._subject.run(scale) for scale in self._scales}
        found = {scale: _differences(got, self._expected, self._bounds) for scale, got in outcomes.items()}
        return [Check(switch, scale, found[scale], advice) for scale in found], outcomes[1.0]

    def _compile(self, units: Units) -> list[Check]:
        config = self._config
        with wrapped(self._subject.model, units, config.activation_checkpoint.mode, config.compile.backend):
            return self._compare("compiled against eager")[0]

    def _find_eager_modules(self) -> str:
        """Add the smallest module that fails when it alone is compiled, until the rest passes."""
        model, eager = self._subject.model, list(self._config.compile.eager_modules)

        def fails(units: Units) -> bool:
            return _failure(self._compile(units)) is not None

        while True:
            eager.append(_bisect(model, units_of(model, True, eager), fails))
            if not fails(units_of(model, True, eager)):
                break
            if eager[-1] == "layers":
                return "It differs with no module compiled, too: the run is not reproducible."
        return "Keep it out of the compiler: [compile] eager_modules = [" + ", ".join(f'"{n}"' for n in eager) + "]"


def _failure(checks: list[Check]) -> Difference | None:
    return next((check.failure for check in checks if check.failure), None)


def _bisect(model: Decoder, units: Units, fails: Callable[[Units], bool]) -> str:
    """The name within a block of the smallest part of `units` that fails alone, or "layers" if no part does."""
    blocks = [f"layers.{index}" for index in range(len(model.layers))]
    compiled = tuple(f"{unit}." for unit, on in units.items() if on)

    def parts_fail(names: list[str]) -> bool:
        wanted = (f"{block}.{name}" for block in blocks for name in names)
        return fails({name: True for name in wanted if f"{name}.".startswith(compiled)})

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
