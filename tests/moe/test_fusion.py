"""The FP8 casts, permute and unpermute: equal to the plain formulas, and open to the compiler. None needs DeepEP."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from epautotune import MoE, combine, dispatch
from epautotune.moe import fp8
from epautotune.moe.checkpointing import checkpointed
from epautotune.moe.permute import Pairs, permute, sort_pairs, unpermute
from epautotune.state import STATE
from tests.moe.support import TOKENS, error, one_rank, randn, started
from tests.moe.test_compile import forget_compiled_code

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])


def wide_ranging(rows, dtype, device):
    x = randn(0, rows, 256) * torch.logspace(-6, 3, rows)[:, None]
    x[:1] = 0
    return x.to(device, dtype)


def routed(rows, device, unused=0.5):
    idx = randn(1, rows, 8).argsort(1)[:, :4].masked_fill(randn(2, rows, 4).sigmoid() <= unused, -1)
    return Pairs(*sort_pairs(idx.to(device), idx[idx >= 0].bincount(minlength=8)))


def plain_sum(x, pairs, rows):
    by_slot = x.new_zeros(rows * 4, x.shape[1], dtype=torch.float32).index_copy(0, pairs.slots, x.float())
    return sum(by_slot.unflatten(0, (rows, 4)).unbind(1)).to(x.dtype)


def same_bits(got, expected):
    return got.dtype == expected.dtype and torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def recording(names):
    """A compiler that runs the forward and backward graphs as they are, and notes their ops."""

    def note(graph, _):
        names.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    forget_compiled_code()
    return aot_autograd(fw_compiler=note)


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [0, 50])
def test_the_fp8_casts_give_the_bits_of_the_plain_formulas(device, dtype, rows):
    x = wide_ranging(rows, dtype, device)
    values, scales = fp8.quantize(x.T.contiguous().T)
    assert same_bits(scales, x.view(rows, 2, 128).abs().amax(2).float().clamp(min=1e-12) / 448)
    by_column = scales.repeat_interleave(128, 1)
    assert same_bits(values, (x / by_column).to(torch.float8_e4m3fn))
    assert same_bits(fp8.dequantize(values, scales, dtype), (values.float() * by_column).to(dtype))


@devices
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize(("rows", "unused"), [(50, 0.5), (50, 1), (0, 0.5)], ids=["some", "no-pairs", "no-rows"])
def test_permute_and_unpermute_are_the_plain_gather_and_sum_and_each_others_backward(device, compiled, rows, unused):
    def both(x, y):
        return permute(x, pairs), unpermute(y, pairs)

    pairs, names = routed(rows, device, unused), []
    x, y = ((randn(size, size, 64) / 3).to(device).requires_grad_() for size in (rows, len(pairs.rows)))
    gathered, summed = (torch.compile(both, backend=recording(names), fullgraph=True) if compiled else both)(x, y)
    assert torch.equal(gathered, x[pairs.rows])
    assert torch.equal(summed, plain_sum(y, pairs, rows))
    grad_x, grad_y = torch.autograd.grad((gathered, summed), (x, y), (y, x))
    assert torch.equal(grad_x, summed)
    assert torch.equal(grad_y, gathered)
    assert bool(names) == compiled
    assert not [name for name in names for word in ("epautotune", "embedding", "index_add", "put") if word in name]


def test_the_traced_layer_casts_outside_its_opaque_ops_and_sends_once_under_selective_checkpointing():
    names, results = [], []
    with one_rank(), started("torch", fp8=True):
        torch.manual_seed(0)
        layer, x = MoE(), randn(0, TOKENS, 256).requires_grad_()
        selective = checkpointed(layer, "selective")
        for run in (layer, selective, torch.compile(selective, backend=recording(names), fullgraph=True)):
            y = run(x)
            results.append([y.detach(), *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))])
    for expected, recomputed, traced in zip(*results, strict=True):
        assert torch.equal(recomputed, expected)
        assert error(traced, expected) < 1e-6
    opaque = {name.split(".")[1] for name in names if name.startswith("epautotune.")}
    exchanges = {"dispatch", "dispatch_backward", "combine_start", "combine_wait", "combine_backward"}
    assert opaque == exchanges | {"router_logits", "sort_pairs", "grouped_matmul", "grouped_outer"}
    assert names.count("epautotune.dispatch.default") == 1
    assert names.index("aten.abs.default") < names.index("epautotune.dispatch.default")
    assert not [name for name in names if "embedding" in name]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "broken-graph"])
@pytest.mark.parametrize(("tokens", "expert"), [(5, 0), (5, -1), (0, 0)], ids=["some", "no-rows", "no-tokens"])
def test_fp8_rows_can_be_changed_in_place_and_pass_their_gradient_through(compiled, tokens, expert):
    def double(x):
        rows, *_, handle = dispatch(x, torch.full((tokens, 1), expert), torch.ones(tokens, 1))
        return combine(rows.mul_(2), handle)

    with one_rank(), started("torch", fp8=True):
        x, gain = wide_ranging(tokens, torch.bfloat16, "cpu").requires_grad_(), 2 * (expert >= 0)
        y = (torch.compile(double, backend=recording([])) if compiled else double)(x)
        y.sum().backward()
        assert compiled or not STATE.handles
    assert torch.equal(y, gain * fp8.dequantize(*fp8.quantize(x.detach()), x.dtype))
    assert torch.equal(x.grad, torch.full_like(x, gain))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.inductor), pytest.param("cuda", marks=on_gpu)]
)
def test_inductor_makes_no_fp32_copy_of_the_rows(device):
    from torch._inductor.utils import run_and_get_code

    def all_three(x, values, scales, y):
        return *fp8.quantize(x), fp8.dequantize(values, scales, x.dtype), unpermute(y, pairs)

    forget_compiled_code()
    x, pairs = wide_ranging(50, torch.bfloat16, device), routed(50, device)
    values, scales = fp8.quantize(x)
    y = randn(3, len(pairs.rows), 256).to(device, torch.bfloat16)
    got, (code,) = run_and_get_code(torch.compile(all_three, fullgraph=True), x, values, scales, y)
    buffers = [line for line in code.splitlines() if f"= empty_strided_{device}((" in line]
    wide = [line for line in buffers if "256), (" in line or "128), (" in line]
    assert len(wide) == 3  # the results
    assert not [line for line in wide if "float32" in line]
    assert "extern_kernels." not in code
    assert "= torch.ops.aten." not in code
    # A compiled division may be off in its last bit, which moves a value that lay on a tie to its other neighbour.
    torch.testing.assert_close(got[1], scales, rtol=1e-6, atol=0)
    steps = (got[0].view(torch.uint8).int() - values.view(torch.uint8).int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 0.02
    assert same_bits(got[2], fp8.dequantize(values, scales, x.dtype))
    assert torch.equal(got[3], plain_sum(y, pairs, 50))
