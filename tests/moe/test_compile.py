import gc
import importlib

import pytest
import torch
import torch.distributed as dist

from epautotune import MoE, combine, dispatch
from epautotune.moe.checkpointing import checkpointed
from epautotune.state import STATE
from tests.moe.support import (
    TOKENS,
    against_dense,
    assert_within,
    bound_of,
    error,
    logging_calls,
    randn,
    run_on,
    started,
)
from tests.support.deep_ep_env import CallLog

SHAPE = {"num_shared_experts": 1, "route_norm": True, "load_balance_coeff": 1e-3, "mlp_bias": True}
inductor = pytest.mark.inductor
slow = pytest.mark.slow


def forget_compiled_code():
    """The caches on disk too: their keys do not cover an op's backward formula, so they would hide a change to it."""
    torch.compiler.reset()
    importlib.import_module("torch._inductor.config").fx_graph_cache = False
    importlib.import_module("torch._functorch.config").enable_autograd_cache = False


def check_compiled(backend, env, compiler, mode, fullgraph):
    def wrap(layer):
        if mode == "full-outside":
            return checkpointed(torch.compile(layer, backend=compiler, fullgraph=fullgraph), "full")
        return torch.compile(checkpointed(layer, mode), backend=compiler, fullgraph=fullgraph)

    forget_compiled_code()
    with logging_calls(env), started(backend, SHAPE) as dtype:
        errors = against_dense(SHAPE, dtype, wrap, idle_rank=True)
        gc.collect()  # the compiler's own frames hold on to the first call's tensors
        assert not STATE.handles
    return errors


@pytest.mark.parametrize(
    ("job", "compiler", "mode", "fullgraph", "calls"),
    [
        pytest.param("v1-2", "aot_eager", "selective", True, 4, marks=slow),
        pytest.param("torch-2", "inductor", "none", True, 0, marks=inductor),
        pytest.param("v1-2", "inductor", "none", False, 4, marks=inductor),
        pytest.param("v1-2", "inductor", "selective", True, 4, marks=inductor),
        pytest.param("v2-4", "inductor", "full", True, 5, marks=inductor),
        pytest.param("v2-4", "aot_eager", "full-outside", True, 6, marks=slow),
    ],
)
def test_compiled_with_a_rank_that_receives_nothing(ranks, tmp_path, job, compiler, mode, fullgraph, calls):
    log = CallLog(tmp_path)
    assert_within(run_on(ranks, job, check_compiled, log.env, compiler, mode, fullgraph), bound_of(job))
    assert not log.events("violation")
    assert len(log.events("dispatch", "combine", rank=1)) == calls


def break_the_graph_at_dispatch(backend):
    def own_layer(x, idx, weights):
        rows, _, recv_weights, handle = dispatch(x, idx, weights)
        torch._dynamo.graph_break()
        return combine(rows * recv_weights, handle)

    forget_compiled_code()
    with started(backend):
        x = randn(dist.get_rank(), TOKENS, 256).requires_grad_()
        y = torch.compile(own_layer)(x, torch.zeros(TOKENS, 1, dtype=torch.int64), torch.full((TOKENS, 1), 2.0))
        y.sum().backward()
        return torch.equal(y, 2 * x), x.grad.unique().tolist()


@inductor
def test_a_graph_specialised_on_no_rows_still_makes_its_backward_calls(ranks):
    assert run_on(ranks, "torch-2", break_the_graph_at_dispatch) == [(True, [2.0])] * 2


def send_nothing_from_rank_1(backend):
    forget_compiled_code()
    with started(backend, SHAPE):
        torch.manual_seed(0)
        layer, grads = MoE(), []

        def residual(x):
            return x + 2 * layer(x)

        for run in (residual, torch.compile(residual)):
            x = randn(0, 0 if dist.get_rank() else TOKENS, 256).requires_grad_()
            grads.append(torch.autograd.grad(run(x).square().sum(), (x, layer.experts.w1)))
        return {name: error(got, expected) for name, expected, got in zip(("x", "w1"), *grads, strict=True)}


@inductor
def test_a_graph_specialised_on_no_tokens_still_makes_its_backward_calls(ranks):
    assert_within(run_on(ranks, "torch-2", send_nothing_from_rank_1), bound_of("torch-2"))


def infer(backend):
    forget_compiled_code()
    with started(backend, SHAPE), torch.inference_mode():
        layer = MoE().eval()
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        inputs = [randn(tokens + dist.get_rank(), tokens, 256) for tokens in (8, 20, 33)]
        return max(float((compiled(x) - layer(x)).abs().max()) for x in inputs), len(STATE.handles)


@slow
def test_compiled_inference_with_changing_token_counts(ranks):
    for gap, handles in run_on(ranks, "torch-2", infer):
        assert gap < 1e-5
        assert handles == 0
