"""Times the layer's own work: on a GPU if there is one, and otherwise on the CPU.

    python benchmarks/layer.py

times the FP8 casts and unpermute: the plain formula unfused, then the layer's code in eager mode and compiled.

    pip install --no-deps --target /tmp/torchtitan torchtitan==0.2.2
    python benchmarks/layer.py /tmp/torchtitan

times route, permute, scale and unpermute, forward and backward, beside torchtitan's DeepEP path.
Both layers run their real code on the same BF16 tensors, as one rank of 8. Communication and the experts' GEMMs and
activation are replaced by tensors made in advance. First, with real experts, the two must agree.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib
import statistics
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epautotune.moe import experts, fp8
from epautotune.moe.layer import MoE
from epautotune.moe.permute import Pairs, sort_pairs, unpermute
from epautotune.space.target import FP8_BLOCK, Gpu, Target, Workload
from epautotune.state import STATE
from epautotune.transports.protocol import Pending, Received, Route
from epautotune.transports.registry import PLAIN

Modules = tuple[types.ModuleType, ...]

RANKS = 8
# dim, experts, top_k, expert width, further keys
SHAPES = {
    "DeepSeek-V3 16B": (2048, 64, 6, 1408, {"score_func": "softmax", "route_norm": False}),
    "DeepSeek-V3 671B": (
        *(7168, 256, 8, 2048),
        {"score_func": "sigmoid", "route_norm": True, "num_expert_groups": 8, "num_limited_groups": 4},
    ),
    "Qwen3-30B-A3B": (2048, 128, 8, 768, {"score_func": "softmax", "route_norm": True}),
    "gpt-oss-20b, no biases": (2880, 32, 4, 2880, {"score_func": "softmax", "route_norm": True}),
}


class Wire:
    """What rank 0 would receive from uniform routers. Serves as our back end."""

    group = None

    def __init__(self, dim: int, num_experts: int, top_k: int, tokens: int, device: torch.device) -> None:
        self.target, self.device = (
            Target(PLAIN, "", Gpu("", 0), Workload(dim, num_experts, top_k, tokens, RANKS)),
            device,
        )
        local = num_experts // RANKS
        idx = torch.rand(RANKS * tokens, num_experts).topk(top_k).indices
        idx = idx[(idx < local).any(1)]
        self.idx = idx.masked_fill(idx >= local, -1)
        self.counts = self.idx[self.idx >= 0].bincount(minlength=local).tolist()
        self.weights = (torch.rand(idx.shape) + 0.1) * (self.idx >= 0)
        self.rows, self.tokens = (torch.randn(size, dim).bfloat16() for size in (len(idx), tokens))
        self.token_weights, self.sent = torch.rand(tokens, top_k), []

    def wire_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def expect(self, combine: object) -> None:
        """No setting changes what this wire delivers."""

    def dispatch(self, *_: object) -> Pending[Received]:
        route = Route(None, 2, len(self.tokens), self.counts)
        return Pending(Received(self.rows.detach(), self.idx.detach(), self.weights.detach(), route))

    def redispatch(self, *_: object) -> Pending[Tensor]:
        return Pending(self.rows.detach())

    def combine(
        self,
        x: Tensor,
        route: object = None,
        setting: object = None,
        topk_weights: Tensor | None = None,
        overlap: bool = False,
    ) -> Pending[tuple[Tensor, Tensor | None]]:
        self.sent = [*self.sent[-1:], (x.detach(), topk_weights)]
        return Pending((self.tokens.detach(), None if topk_weights is None else self.token_weights.detach()))


class WireAsBuffer:
    """The same tensors through the calls of `deep_ep.Buffer`."""

    def __init__(self, wire: Wire) -> None:
        self.wire, self.event = wire, types.SimpleNamespace(current_stream_wait=lambda: None)

    def get_dispatch_layout(self, topk_idx: Tensor, num_experts: int) -> tuple:
        return *[topk_idx] * 4, None

    def dispatch(self, **_: object) -> tuple:
        got = self.wire.dispatch().wait()
        return got.x, got.topk_idx, got.topk_weights, self.wire.counts, "handle", self.event

    def combine(self, x: Tensor, topk_weights: Tensor | None = None, **_: object) -> tuple:
        return *self.wire.combine(x, topk_weights=topk_weights).wait(), self.event


class Free(torch.autograd.Function):
    """Takes the place of a GEMM or of the activation: returns `output`, and gives each input the gradient `grad`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.grads = [grad] * len(inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grads


def torchtitan_folder(text: str) -> Path:
    if not Path(text, "torchtitan/distributed/deepep/deepep.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no torchtitan 0.2.2")
    return Path(text)


def import_torchtitan(folder: Path) -> Modules:
    """Only its MoE files, so that neither its dependencies nor DeepEP need be installed."""
    for name in ("torchtitan", "torchtitan.distributed", "torchtitan.models", "torchtitan.models.moe"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    for name in ("deep_ep", "deep_ep.utils", "torchtitan.models.utils", "torchtitan.models.moe.utils"):
        sys.modules[name] = types.SimpleNamespace(
            Buffer=object,
            EventHandle=object,
            EventOverlap=type("EventOverlap", (), {"__init__": lambda *_: None}),
            trunc_normal_=None,
            indices_padding_wrapper=None,
        )
    calls = importlib.import_module("torchtitan.distributed.deepep.deepep")
    calls._lib.impl("dispatch", calls._dispatch_op_impl, "CPU")
    calls._lib.impl("combine", calls._combine_op_impl, "CPU")
    histc = torch.histc  # their router gives it integers, which only its CUDA kernel takes
    torch.histc = lambda ids, **bins: histc(ids if ids.is_cuda else ids.float(), **bins)
    modules = (importlib.import_module(f"torchtitan.models.moe.{name}") for name in ("moe", "moe_deepep"))
    return calls, *modules


def our_layer(dim: int, **keys: Any) -> MoE:
    """Return the layer of rank 0. Without a process group it would hold the experts of all ranks."""
    layer = MoE(dim, **keys).bfloat16()
    for weight in layer.experts.parameters():
        weight.data = weight.data[: len(weight) // RANKS]
    return layer


@contextlib.contextmanager
def both_layers(
    torchtitan: Modules, shape: tuple, score_before: bool, tokens: int, device: torch.device, real_experts: bool = False
) -> Iterator[tuple[Wire, tuple[nn.Module, MoE]]]:
    calls, moe, moe_deepep = torchtitan
    dim, num_experts, top_k, width, routing = shape
    wire = Wire(dim, num_experts, top_k, tokens, device)
    keys = {"num_experts": num_experts, "top_k": top_k, "score_before_experts": score_before, **routing}
    made = {size: torch.randn(sum(wire.counts), size).bfloat16() for size in {dim, width}}

    def their_experts(x: Tensor, _: object, topk_idx: Tensor, topk_weights: Tensor, num_experts: int) -> Tensor:
        """What the hooks of their DeepEPExpertParallel do."""
        local = num_experts // RANKS
        x, counts, state = calls.dispatch_tokens(x, topk_idx, topk_weights, local, num_experts, None, score_before)
        if not real_experts:
            return calls.combine_tokens(Free.apply(made[dim], made[dim], x), state)
        weights = ours.experts.w1, ours.experts.w2, ours.experts.w3
        return calls.combine_tokens(moe._run_experts_for_loop(*weights, x, counts), state)

    def free_matmul(x: Tensor, weight: Tensor, *_: object) -> Tensor:
        # Adding w3's gradient to w1's belongs to the experts, and is left out on both sides.
        grad = None if weight._base is ours.experts.w3 else made[x.shape[1]]
        return Free.apply(made[weight.shape[2]], grad, x)

    def free_swiglu(gate: Tensor, up: Tensor) -> Tensor:
        return Free.apply(made[width], made[width], gate, up)

    with contextlib.ExitStack() as stack:
        stack.enter_context(STATE.using(wire, wire.target.default()))
        stack.enter_context(mock.patch.multiple(calls, _buffer=WireAsBuffer(wire), get_buffer=lambda *_: calls._buffer))
        if not real_experts:
            stack.enter_context(mock.patch.multiple(experts, grouped_matmul=free_matmul, swiglu=free_swiglu))
        ours = our_layer(dim, moe_inter_dim=width if real_experts else 1, **keys)
        if not real_experts:  # the true shapes, without their gigabytes
            for weight, size in zip(ours.experts.parameters(), [(width, dim), (width, dim), (dim, width)], strict=True):
                weight.data = weight.data.expand(-1, *size)
        theirs = moe_deepep.DeepEPMoE(moe.MoEArgs(num_shared_experts=0, load_balance_coeff=None, **keys), dim, 1)
        theirs.router.gate = ours.router.gate
        theirs.experts.forward = their_experts
        yield wire, (theirs, ours)


def step(layer: nn.Module, wire: Wire) -> None:
    layer(wire.tokens[None].detach().requires_grad_()).backward(wire.tokens[None])
    layer.zero_grad()


def check_agreement(torchtitan: Modules, score_before: bool, device: torch.device) -> None:
    """What each layer hands to its two combines: the weighted outputs, and the gradients of rows and weights."""
    with both_layers(torchtitan, (256, 32, 4, 64, {}), score_before, 64, device, True) as (wire, layers):
        sent = []
        for layer in layers:
            step(layer, wire)
            sent.append([wire.sent[0][0], *wire.sent[1]])
    for theirs, ours in zip(*sent, strict=True):
        gap = (theirs.float() - ours.float()).norm() / theirs.float().norm()
        assert gap < 0.02, f"the layers disagree by {gap:.3f}"


def kept_mb(layer: nn.Module, wire: Wire) -> tuple[float, float]:
    """Activations saved for the backward pass, and the FP32 part of them."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(layer, wire)
    for given in (wire.tokens, *layer.parameters()):
        kept.pop(given.untyped_storage().data_ptr(), None)
    sizes = [(tensor.untyped_storage().nbytes() / 2**20, tensor.dtype) for tensor in kept.values()]
    return sum(size for size, _ in sizes), sum(size for size, dtype in sizes if dtype == torch.float32)


def time_ms(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean of `calls` calls in a row."""
    if device.type == "cpu":  # the time of its one thread, which other programs disturb less than the wall clock
        began = time.process_time()
        for _ in range(calls):
            work()
        return 1000 * (time.process_time() - began) / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.current_stream(device).synchronize()  # not the device, where another stream may be holding SMs
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def medians_ms(works: list[Callable[[], object]], device: torch.device, rounds: int, calls: int = 1) -> list[float]:
    times = [[time_ms(work, device, calls) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def unfused_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.unflatten(1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(2).float().clamp_(min=1e-12) / 448
    return (blocks / scales.unsqueeze(2)).to(torch.float8_e4m3fn).flatten(1), scales


def unfused_dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.unflatten(1, (-1, FP8_BLOCK)).float().mul_(scales.unsqueeze(2)).to(dtype).flatten(1)


def unfused_unpermute(x: Tensor, pairs: Pairs) -> Tensor:
    return F.embedding_bag(pairs.by_row, x, pairs.starts, mode="sum")


def kernels(wire: Wire) -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any], tuple]]:
    """Each one's name, unfused form, form in the layer, and arguments."""
    dim = wire.rows.shape[1]
    if dim % FP8_BLOCK == 0:
        yield "to FP8", unfused_quantize, fp8.quantize, (wire.tokens,)
        yield "from FP8", unfused_dequantize, fp8.dequantize, (*fp8.quantize(wire.rows), torch.bfloat16)
    pairs = Pairs(*sort_pairs(wire.idx, torch.tensor(wire.counts, device="cpu")))
    outputs = torch.randn(sum(wire.counts), dim, device=wire.device).bfloat16()
    yield "unpermute", unfused_unpermute, unpermute, (outputs, pairs)


def differing_percent(got: Tensor | tuple[Tensor, ...], expected: Tensor | tuple[Tensor, ...]) -> float:
    """Of the rows' values, without their scales."""
    got, expected = ((rows if isinstance(rows, Tensor) else rows[0]).float() for rows in (got, expected))
    assert (got - expected).norm() < 0.02 * expected.norm(), "the forms disagree"
    return 100 * float((got != expected).float().mean())


def compare_kernels(tokens: int, rounds: int, device: torch.device) -> None:
    print("| Shape | Step | Unfused, ms | Eager, ms | Compiled, ms | Values that differ, % |\n" + "|---" * 6 + "|")
    for name, (dim, num_experts, top_k, *_) in SHAPES.items():
        with device:
            wire = Wire(dim, num_experts, top_k, tokens, device)
        torch.compiler.reset()  # or the widths would become dynamic, which a model's are not
        for kernel, unfused, ours, arguments in kernels(wire):
            forms = unfused, ours, torch.compile(ours, fullgraph=True)
            works = [functools.partial(form, *arguments) for form in forms]
            expected, *results = (work() for work in works)  # and warms up
            differing = " / ".join(f"{differing_percent(result, expected):.2g}" for result in results)
            # On a GPU, calls in a row hide the time that it takes to launch the first.
            times = medians_ms(works, device, rounds, calls=20 if device.type == "cuda" else 1)
            print(f"| {name} | {kernel} | {' | '.join(f'{ms:.3f}' for ms in times)} | {differing} |", flush=True)


def compare_layers(torchtitan: Modules, tokens: int, rounds: int, device: torch.device) -> None:
    print(
        "| Shape | Scores | torchtitan, ms | epautotune, ms | Speed-up | Kept, MB | of it FP32 |\n" + "|---" * 7 + "|"
    )
    for score_before in (False, True):
        with device:
            check_agreement(torchtitan, score_before, device)
        for name, shape in SHAPES.items():
            with contextlib.ExitStack() as stack:
                with device:
                    wire, layers = stack.enter_context(both_layers(torchtitan, shape, score_before, tokens, device))
                (their_mb, their_fp32), (our_mb, our_fp32) = (kept_mb(layer, wire) for layer in layers)  # and warms up
                theirs, ours = medians_ms([functools.partial(step, layer, wire) for layer in layers], device, rounds)
            print(
                f"| {name} | {'before' if score_before else 'after'} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} "
                f"| {their_mb:.0f} / {our_mb:.0f} | {their_fp32:.1f} / {our_fp32:.1f} |",
                flush=True,
            )


def keep_freed_memory() -> None:
    """As CUDA's allocator does. Otherwise page faults take more than half the time of both layers on a CPU."""
    with contextlib.suppress(OSError):
        mallopt, trim_threshold, mmap_max = ctypes.CDLL("libc.so.6").mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("torchtitan", type=torchtitan_folder, nargs="?", help="the folder that holds torchtitan 0.2.2")
    parser.add_argument("--tokens", type=int, default=2048, help="per rank (default: 2048)")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if min(args.tokens, args.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    print(f"{device}, torch {torch.__version__}, {args.tokens} tokens a rank, median of {args.rounds} rounds\n")
    if args.torchtitan:
        compare_layers(import_torchtitan(args.torchtitan), args.tokens, args.rounds, device)
    else:
        compare_kernels(args.tokens, args.rounds, device)


if __name__ == "__main__":
    main()
