import collections
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from epautotune import InputError, MoE, RunError
from epautotune.moe.checkpointing import checkpointed
from epautotune.moe.permute import grouped_matmul, scale
from epautotune.state import STATE
from tests.moe.support import (
    BOUNDS,
    JOBS,
    SHAPE,
    TOKENS,
    against_dense,
    assert_within,
    bound_of,
    error,
    logging_calls,
    nan_in_fresh_memory,
    one_rank,
    randn,
    run_on,
    started,
)
from tests.support.deep_ep_env import CallLog

FULL = {"num_shared_experts": 2, "score_func": "sigmoid", "route_norm": True, "load_balance_coeff": 1e-3}
SHAPES = {
    "plain": {},
    "biases": {"mlp_bias": True, "route_scale": 2.5, **FULL},
    "wide": {"moe_inter_dim": 264},
    "wide-score-before": {"moe_inter_dim": 264, "score_before_experts": True},
    "biases-score-before": {"mlp_bias": True, "score_before_experts": True, "load_balance_coeff": 1e-3},
}


def check_layer(backend, shape, env, mode="none", idle_rank=False):
    with logging_calls(env), started(backend, shape) as dtype:
        # DeepEP 2.x refuses torch's deterministic mode.
        with torch.enable_grad() if backend == "deepep-v2" else nan_in_fresh_memory():
            errors = against_dense(shape, dtype, lambda layer: checkpointed(layer, mode), idle_rank)
        assert not STATE.handles
    return errors


@pytest.mark.parametrize("job", ["torch-1", *JOBS])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_layer_matches_a_dense_reference_with_nan_in_fresh_memory(ranks, tmp_path, job, shape):
    log = CallLog(tmp_path)
    idle_rank = shape == "biases" and job != "torch-1"
    assert_within(run_on(ranks, job, check_layer, SHAPES[shape], log.env, idle_rank=idle_rank), bound_of(job))
    assert not log.events("violation")


@pytest.mark.parametrize("job", ["torch-2", "v1-2", "v2-4"])
@pytest.mark.parametrize(("mode", "calls"), [("selective", 4), ("full", 6)])
def test_checkpointing_keeps_the_gradients_and_only_full_communicates_again(ranks, tmp_path, job, mode, calls):
    log = CallLog(tmp_path)
    assert_within(run_on(ranks, job, check_layer, FULL, log.env, mode, idle_rank=True), bound_of(job))
    assert not log.events("violation")
    if job != "torch-2":
        assert len(log.events("dispatch", "combine", rank=0)) == calls


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


@pytest.fixture
def alone():
    with one_rank(), started("torch", FULL):
        torch.manual_seed(0)
        yield MoE(), randn(0, TOKENS, 256).requires_grad_()


def test_selective_checkpointing_routes_once_and_counts_only_the_shared_experts_matmuls(alone):
    layer, x = alone
    counts = {}
    for mode in ("none", "selective"):
        with Ops() as seen:
            checkpointed(layer, mode)(x).sum().backward()
        counts[mode] = collections.Counter(seen.names)
    again = counts["selective"] - counts["none"]
    assert again["aten::mm"] == 1  # of three, the first and the third are saved
    assert not {"aten::topk", "epautotune::router_logits", "epautotune::sort_pairs"} & set(again)


def test_shared_experts_run_while_the_combine_is_in_flight(alone):
    layer, x = alone
    with Ops() as seen:
        layer(x)
    between = seen.names[seen.names.index("epautotune::combine_start") : seen.names.index("epautotune::combine_wait")]
    assert between.count("aten::mm") == 3


def host_reads(backend):
    """Reads of tensors by the host, in a step of the layer and in the back end's own four calls."""

    def count(work):
        calls = collections.Counter()
        with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
            for name in ("item", "tolist", "nonzero", "cpu"):
                original = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda *a, n=name, f=original, **k: calls.update([n]) or f(*a, **k))
            work()
        hidden = ("aten::item", "aten::nonzero", "aten::masked_select", "aten::repeat_interleave", "aten::bincount")
        return calls + collections.Counter(event.name for event in profile.events() if event.name in hidden)

    with started(backend, SHAPES["biases"] | {"num_expert_groups": 4, "num_limited_groups": 2}) as dtype:
        layer, x = MoE().to(dtype), randn(dist.get_rank(), TOKENS, 256).to(dtype).requires_grad_()
        active, pair = STATE.active()
        active.build()  # which setup() leaves to the first call
        with torch.no_grad():
            idx, weights = layer.router(x, layer.expert_bias)

        def bare():
            got = active.dispatch(x.detach(), idx, weights, pair.dispatch).wait()
            active.combine(got.x, got.route, pair.combine, overlap=True).wait()
            active.redispatch(x.detach(), got.route, pair.dispatch).wait()
            active.combine(got.x, got.route, pair.combine, got.topk_weights).wait()

        return dict(count(lambda: layer(x).sum().backward())), dict(count(bare))


@pytest.mark.parametrize("job", ["torch-2", "v1-2"])
def test_the_layer_adds_no_host_sync(ranks, job):
    for with_layer, bare in run_on(ranks, job, host_reads):
        assert bare["tolist"] > 0
        assert with_layer == bare


@pytest.mark.parametrize("options", [{}, {"mlp_bias": True}, {"score_before_experts": True}], ids=str)
def test_nothing_wide_is_kept_in_fp32_for_the_backward_pass(options):
    layer, kept = MoE(**SHAPE, **options, expert_parallel=False).bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        layer(randn(0, TOKENS, 256).bfloat16().requires_grad_())
    assert max(tensor.numel() for tensor in kept if tensor.dtype == torch.float32) == TOKENS * SHAPE["num_experts"]


@pytest.mark.slow
def test_memory_is_flat_over_500_steps():
    def live_tensors():
        return sum(type(value) is torch.Tensor for value in gc.get_objects()), len(weakref.finalize._registry)

    with one_rank(), started("torch", {"dim": 16, "moe_inter_dim": 8, "num_experts": 4, "num_shared_experts": 1}):
        layer, x = MoE(), randn(0, 8, 16).requires_grad_()
        for step in range(500):
            checkpointed(layer, {1: "full", 2: "selective"}.get(step % 25, "none"))(x).sum().backward()
            assert not STATE.handles
            if step == 49:
                gc.collect()
                early = live_tensors()
        gc.collect()
        assert all(late <= then for late, then in zip(live_tensors(), early, strict=True))


def test_scores_multiply_in_fp32():
    x, scores = randn(0, 700, 256).bfloat16().requires_grad_(), torch.rand(700).requires_grad_()
    grad = randn(1, 700, 256).bfloat16()
    y, expected = scale(x, scores), (x.float() * scores[:, None]).bfloat16()
    assert torch.equal(y, expected)
    got, wanted = (torch.autograd.grad(output, (x, scores), grad) for output in (y, expected))
    assert torch.equal(got[0], wanted[0])
    assert error(got[1], wanted[1]) < 1e-6


def test_torchs_grouped_gemm_is_called_correctly(monkeypatch):
    """GPUs take this path. Here torch serves the same calls with a loop of its own."""
    monkeypatch.setattr("epautotune.moe.permute._has_kernel", lambda *_: True)
    counts = torch.tensor([5, 0, 12, 0])
    x, weight = randn(0, 17, 32).bfloat16().requires_grad_(), randn(1, 4, 16, 32).bfloat16().requires_grad_()
    with nan_in_fresh_memory():
        y = grouped_matmul(x, weight.mT, counts, counts.cumsum(0).int())
        got = y, *torch.autograd.grad(y.sum(), (x, weight))
    expected = torch.cat([x[:5] @ weight[0].T, x[5:] @ weight[2].T])
    for value, wanted in zip(got, (expected, *torch.autograd.grad(expected.sum(), (x, weight))), strict=True):
        assert error(value, wanted) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_gpu_kernels_agree_with_the_cpu(shape):
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        layer = MoE(**SHAPE, **SHAPES[shape], expert_parallel=False).to(device, torch.bfloat16)
        x = randn(0, 3, 256).to(device, torch.bfloat16).requires_grad_()  # so few that some experts get none
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))])
    for expected, got in zip(*results, strict=True):
        assert error(got.cpu(), expected) < BOUNDS[torch.bfloat16]


def test_under_autocast_the_router_stays_fp32(alone):
    layer, x = alone
    expected, routing = layer(x), layer.router(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        assert all(map(torch.equal, layer.router(x), routing))
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert error(y, expected) < BOUNDS[torch.bfloat16]
    assert layer.experts.w1.grad.dtype == torch.float32


def test_the_bias_evens_out_the_load_and_survives_bf16():
    torch.manual_seed(0)
    layer = MoE(32, 8, 2, score_func="sigmoid", load_balance_coeff=0.01, expert_parallel=False).bfloat16()
    assert layer.expert_bias.dtype == torch.float32
    x, spreads = (randn(0, 256, 32) + 1).bfloat16(), []
    for _ in range(40):
        with torch.no_grad():
            layer(x)
        spreads.append(int(layer.tokens_per_expert.max() - layer.tokens_per_expert.min()))
        layer.balance()
    assert spreads[0] > 100
    assert spreads[-1] < 30


def test_arguments_override_what_setup_stored(alone):
    layer = MoE(moe_inter_dim=16)
    assert layer.experts.w1.shape == (8, 16, 256)
    assert layer.shared_experts.w1.out_features == 32
    assert layer(torch.zeros(2, 0, 256)).shape == (2, 0, 256)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_experts": 16}, "do not fit what setup"),
        ({"dim": 512}, "dim up to 256"),
        ({"dim": 0}, "dim: Input should be greater than 0"),
        ({"score_func": "relu"}, "score_func"),
        ({"num_expert_groups": 3}, "does not divide"),
        ({"top_k": 9, "expert_parallel": False}, "more than num_experts"),
    ],
)
def test_bad_arguments_are_explained(alone, arguments, message):
    with pytest.raises(InputError, match=message):
        MoE(**arguments)


def test_a_wrong_width_is_not_reshaped_into_more_tokens(alone):
    with pytest.raises(InputError, match="layer's dim, 256"):
        alone[0](torch.zeros(4, 512))


def test_without_setup_the_layer_says_what_is_missing():
    with pytest.raises(RunError, match=r"epautotune\.setup"):
        MoE(**SHAPE)
    with pytest.raises(InputError, match="top_k: Field required"):
        MoE(16, 4, expert_parallel=False)
