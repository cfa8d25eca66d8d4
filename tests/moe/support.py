"""Starting a back end inside a test, and a dense MoE in float64 that shares no code with the layer."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

import epautotune
from epautotune.cluster.job import destroy
from tests.double.fresh import fresh_deep_ep
from tests.support.deep_ep_env import LOOPBACK

SHAPE = {"dim": 256, "num_experts": 8, "top_k": 3, "moe_inter_dim": 32}
TOKENS = 24
# The largest relative L2 error of any tensor against the dense reference.
BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 0.02}

# name: ([deepep] backend, release of the double). A name ends in its number of ranks.
JOBS = {
    "torch-2": ("torch", "1"),
    "torch-4": ("torch", "1"),
    "v1-2": ("deepep-v1", "1"),
    "v1-4": ("deepep-v1", "1.2.1"),
    "v2-2": ("deepep-v2", "2.1"),
    "v2-4": ("deepep-v2", "2.5"),
    "hybrid-4": ("hybrid-ep", "hybrid"),
}


def run_on(ranks, job, function, *args, **kwargs):
    """Calls `function(backend, ...)` on the ranks of one of `JOBS`, or with "torch-1" in this process."""
    if job == "torch-1":
        with one_rank():
            return [function("torch", *args, **kwargs)]
    return ranks(int(job[-1])).run(_as_job, job, function, args, kwargs)


def _as_job(job, function, args, kwargs):
    backend, release = JOBS[job]
    with fresh_deep_ep(release, ranks_per_host=2 if job in ("v2-4", "hybrid-4") else 8):
        return function(backend, *args, **kwargs)


@contextlib.contextmanager
def one_rank():
    torch.set_num_threads(1)  # as on the other ranks; on a busy machine threads only wait for each other
    with mock.patch.dict(os.environ, LOOPBACK):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        destroy()


@contextlib.contextmanager
def started(backend, model=None, **deepep):
    """Yields the dtype that the back end moves exactly."""
    config = {"model": SHAPE | (model or {}), "deepep": {"backend": backend, "num_tokens": 64, **deepep}}
    epautotune.setup(config, dist.group.WORLD)
    try:
        yield torch.float32 if backend == "torch" else torch.bfloat16
    finally:
        epautotune.shutdown()


def logging_calls(env):
    return mock.patch.dict(os.environ, env)


@contextlib.contextmanager
def nan_in_fresh_memory():
    torch.use_deterministic_algorithms(True)  # which makes torch.empty fill with NaN
    try:
        assert torch.empty(3).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def randn(seed, *size):
    """Values that BF16 holds exactly."""
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def error(got, expected):
    assert got.shape == expected.shape
    gap = (got.detach().double() - expected.detach().double()).norm()
    return 0.0 if gap == 0 else float(torch.nan_to_num(gap / expected.detach().double().norm(), torch.inf))


def dense_moe(x, weights, shape, expert_bias=None):
    """Every expert on every token. `weights` has the layer's names."""
    logits = x @ weights["router.gate.weight"].T
    scores = logits.sigmoid() if shape.get("score_func") == "sigmoid" else logits.softmax(1)
    chosen = (scores if expert_bias is None else scores + expert_bias).argsort(1, descending=True)[:, : shape["top_k"]]
    scores = scores * torch.zeros_like(scores).scatter(1, chosen, 1)
    if shape.get("route_norm"):
        scores = scores / scores.sum(1, keepdim=True)
    scores = (scores * shape.get("route_scale", 1)).T[:, :, None]

    def linear(name, rows):
        bias = weights[f"experts.b{name}"][:, None] if shape.get("mlp_bias") else 0
        return rows @ weights[f"experts.w{name}"].mT + bias

    before, after = (scores, scores > 0) if shape.get("score_before_experts") else (1, scores)
    y = (after * linear(2, F.silu(linear(1, x * before)) * linear(3, x * before))).sum(0)
    if shape.get("num_shared_experts"):
        w1, w3, w2 = (weights[f"shared_experts.w{name}.weight"].T for name in (1, 3, 2))
        y = y + (F.silu(x @ w1) * (x @ w3)) @ w2
    return y


def layer_errors(layer, y, x, expected_y, expected_grads):
    """Errors by name. `expected_grads` are of all ranks' tokens and all experts, with that of the input as "x"."""
    mine = slice(dist.get_rank() * len(x), (dist.get_rank() + 1) * len(x))
    errors = {"y": error(y, expected_y[mine]), "x": error(x.grad, expected_grads["x"][mine])}
    held = layer.experts.held
    for name, parameter in layer.named_parameters():
        grad, expected = parameter.grad.float(), expected_grads[name]
        if name.startswith("experts."):
            expected = expected[held.start : held.stop]
        else:
            dist.all_reduce(grad)
        errors[name] = error(grad, expected)
    return errors


def against_dense(shape, dtype, wrap=lambda layer: layer, idle_rank=False):
    """One forward and backward pass of `wrap(MoE())`. With `idle_rank`, no token chooses the last rank's experts."""
    size, rank = dist.get_world_size(), dist.get_rank()
    layers = []
    for expert_parallel in (True, False):
        torch.manual_seed(0)
        layers.append(epautotune.MoE(expert_parallel=expert_parallel).to(dtype))
    layer, whole = layers
    if idle_rank:
        layer.expert_bias[-len(layer.experts.held) :] = -10
    inputs, grad = randn(1, size * TOKENS, layer.dim), randn(2, size * TOKENS, layer.dim)
    leaves = {name: value.detach().double().requires_grad_() for name, value in whole.named_parameters()}
    leaves["x"] = inputs.double().requires_grad_()
    expected = dense_moe(leaves["x"], leaves, SHAPE | shape, layer.expert_bias)
    expected.backward(grad.double())

    x = inputs.chunk(size)[rank].to(dtype).requires_grad_()
    y = wrap(layer)(x)
    assert y.dtype == dtype
    y.backward(grad.chunk(size)[rank].to(dtype))
    return layer_errors(layer, y, x, expected, {name: leaf.grad for name, leaf in leaves.items()})


def assert_within(results, bound):
    for rank, errors in enumerate(results):
        assert errors
        assert not {name: value for name, value in errors.items() if not value <= bound}, f"on rank {rank}"


def bound_of(job):
    return BOUNDS[torch.float32 if job.startswith("torch") else torch.bfloat16]
