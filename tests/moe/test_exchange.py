"""`dispatch` and `combine` inside a layer of the user's own."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import epautotune
from epautotune import InputError, RunError, combine, dispatch
from epautotune.moe import ops
from epautotune.space.settings import Pair
from epautotune.state import STATE
from tests.moe.support import (
    JOBS,
    SHAPE,
    TOKENS,
    assert_within,
    bound_of,
    error,
    logging_calls,
    one_rank,
    randn,
    run_on,
    started,
)
from tests.support.deep_ep_env import CallLog


def problem(rank, size, seed=0, idle=False):
    """Some slots and one whole token are -1. With `idle`, the last rank receives nothing and rank 0 sends nothing."""
    tokens, experts = 0 if idle and rank == 0 else TOKENS + rank, 8 - idle * 8 // size
    seed = 100 * seed + 10 * rank
    idx = randn(seed, tokens, experts).argsort(1)[:, :3].masked_fill(randn(seed + 1, tokens, 3) > 0.8, -1)
    idx[:1] = -1
    return randn(seed + 2, tokens, 256), idx, randn(seed + 3, tokens, 3), randn(seed + 4, tokens, 256)


def own_layer(x, idx, weights, gains, overlap=False):
    """An expert multiplies by its row of `gains`. Experts without rows are skipped, as hand-written loops do."""
    rows, recv_idx, recv_weights, handle = dispatch(x, idx, weights)
    assert (rows.dtype, recv_idx.dtype, recv_weights.dtype) == (x.dtype, torch.int64, torch.float32)
    assert handle.counts.tolist() == [int((recv_idx == expert).sum()) for expert in range(len(gains))]
    out = torch.zeros_like(rows, dtype=torch.float32)
    for expert, count in enumerate(handle.counts.tolist()):
        if count:
            out = out + (recv_weights * (recv_idx == expert)).sum(1, keepdim=True) * rows * gains[expert]
    return combine(out.to(x.dtype), handle, overlap=True).wait() if overlap else combine(out.to(x.dtype), handle)


def dense(seeds, idle):
    """By seed, this rank's y and gradients of x and the weights; then its gains' gradient over all seeds and ranks."""
    gains, results = randn(7, 8, 256).double().requires_grad_(), []
    for seed in seeds:
        for rank in range(dist.get_world_size()):
            x, idx, weights, grad = problem(rank, dist.get_world_size(), seed, idle)
            x, weights = x.double().requires_grad_(), weights.double().requires_grad_()
            y = ((weights * (idx >= 0))[:, :, None] * gains[idx]).sum(1) * x
            y.backward(grad.double())
            if rank == dist.get_rank():
                results.append((y, x.grad, weights.grad))
    return results, gains.grad.chunk(dist.get_world_size())[dist.get_rank()]


def check_own_layer(backend, env, idle=False, seeds=(0,), how="plain"):
    """All forward passes run before the first backward pass, and their gradients accumulate."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with logging_calls(env), started(backend) as dtype:
        gains, passes = randn(7, 8, 256).chunk(size)[rank].clone().requires_grad_(), []
        for seed in seeds:
            x, idx, weights, grad = problem(rank, size, seed, idle)
            x, weights = x.to(dtype).requires_grad_(), weights.requires_grad_()
            if how == "strided":
                y = own_layer(x.T.contiguous().T, idx.int().T.contiguous().T, weights.T.contiguous().T, gains)
                grad = grad.T.contiguous().T
            elif how.endswith("reentrant"):
                y = checkpoint(own_layer, x, idx, weights, gains, use_reentrant=how == "reentrant")
            else:
                y = own_layer(x, idx, weights, gains, overlap=how == "overlap")
            passes.append((x, weights, y, grad))
        for *_, y, grad in passes:
            y.backward(grad.to(dtype))
        assert not STATE.handles
    expected, gains_grad = dense(seeds, idle)
    errors = {"gains": error(torch.zeros_like(gains) if gains.grad is None else gains.grad, gains_grad)}
    for seed, (x, weights, y, _), wanted in zip(seeds, passes, expected, strict=True):
        for name, got, want in zip(("y", "x", "weights"), (y, x.grad, weights.grad), wanted, strict=True):
            errors[f"{name} {seed}"] = error(got, want)
    return errors


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"idle": True},
        {"how": "strided"},
        {"how": "overlap", "seeds": (0, 1, 2)},
        {"how": "non-reentrant", "seeds": (0, 1), "idle": True},
        {"how": "reentrant"},
    ],
    ids=lambda case: "-".join(map(str, case.items())),
)
def test_outputs_and_gradients_match_a_dense_reference(ranks, tmp_path, job, case):
    log = CallLog(tmp_path)
    assert_within(run_on(ranks, job, check_own_layer, log.env, **case), bound_of(job))
    assert not log.events("violation")


def gradient_of_every_slot(backend):
    with started(backend):
        x, idx, weights, _ = problem(dist.get_rank(), dist.get_world_size())
        rows, _, recv_weights, _ = dispatch(x, idx, weights.requires_grad_())
        assert rows.dtype == torch.float32
        recv_weights.sum().backward()
        return torch.equal(weights.grad, (idx >= 0).float())


@pytest.mark.parametrize("job", ["torch-2", "v1-2", "v2-4"])
def test_only_the_owner_of_a_slot_gives_its_weight_a_gradient(ranks, job):
    assert all(run_on(ranks, job, gradient_of_every_slot))


def live_handles(backend):
    gc.disable()  # a handle must go at once, not when a cycle happens to be collected
    try:
        with started(backend) as dtype:
            x, idx, weights, _ = problem(dist.get_rank(), dist.get_world_size())
            arguments = x.to(dtype).requires_grad_(), idx, weights, torch.ones(8 // dist.get_world_size(), 256)
            seen = {}
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    y = own_layer(*arguments, overlap=True)
                seen[mode.__name__] = len(STATE.handles)
            y = own_layer(*arguments)
            y.sum().backward(retain_graph=True)
            seen["retained"] = len(STATE.handles)
            y.sum().backward()
            seen["finished"] = len(STATE.handles)
            own_layer(*arguments)
            seen["dropped"] = len(STATE.handles)
            return seen
    finally:
        gc.enable()


@pytest.mark.parametrize("job", ["torch-2", "v1-2", "v2-4"])
def test_a_handle_lives_as_long_as_a_backward_pass_can_need_it(ranks, job):
    for seen in run_on(ranks, job, live_handles):
        assert seen == {"no_grad": 0, "inference_mode": 0, "retained": 1, "finished": 0, "dropped": 0}


def change_settings_midway(backend, env):
    with logging_calls(env), started(backend):
        active, usual = STATE.active()
        other = Pair(usual.dispatch.replace(num_sms=8, nvl_chunk=7), usual.combine.replace(num_sms=8, nvl_chunk=3))
        x, idx, weights, _ = problem(dist.get_rank(), dist.get_world_size())
        with STATE.using(active, other):
            rows, *_, handle = dispatch(x.requires_grad_(), idx, weights)
        combine(rows, handle).sum().backward()


def test_all_four_calls_carry_the_settings_that_the_handle_was_made_with(ranks, tmp_path):
    log = CallLog(tmp_path)
    run_on(ranks, "v1-2", change_settings_midway, log.env)
    calls = [(call["event"], call["num_sms"], call["nvl_chunk"]) for call in log.events("dispatch", "combine", rank=1)]
    assert calls[-4:] == [("dispatch", 8, 7), ("combine", 8, 3), ("dispatch", 8, 7), ("combine", 8, 3)]


def send_fp8(backend, env):
    with logging_calls(env), started(backend, fp8=True):
        x = randn(dist.get_rank(), TOKENS, 256) * torch.logspace(-6, 6, TOKENS)[:, None]
        x[0] = 0
        x = x.bfloat16().requires_grad_()
        rows, *_, handle = dispatch(x, torch.arange(TOKENS)[:, None] % 8, torch.ones(TOKENS, 1))
        y, grad = combine(rows, handle), randn(9, TOKENS, 256).bfloat16()
        y.backward(grad)
        return [error(got, sent) for got, sent in zip(y, x, strict=True)], torch.equal(x.grad, grad)


@pytest.mark.parametrize("job", ["torch-2", "v1-2", "v2-4"])
def test_fp8_rounds_the_forward_dispatch_and_nothing_else(ranks, tmp_path, job):
    log = CallLog(tmp_path)
    for errors, exact_gradient in run_on(ranks, job, send_fp8, log.env):
        assert errors[0] == 0
        assert all(0.01 < value < 0.04 for value in errors[1:])
        assert exact_gradient
    if job != "torch-2":
        assert [call["fp8"] for call in log.events("dispatch", "combine", rank=0)][-4:] == [True, False, False, False]


@pytest.fixture
def alone():
    with one_rank(), started("torch"):
        yield problem(0, 1)[:3]


def test_the_recorder_sees_a_dispatch_once_though_it_is_recomputed(alone, monkeypatch):
    x, idx, weights = alone
    seen = []
    monkeypatch.setattr(STATE, "recorder", seen.append)
    checkpoint(own_layer, x.requires_grad_(), idx, weights, torch.ones(8, 256), use_reentrant=False).sum().backward()
    assert len(seen) == 1
    assert torch.equal(seen[0], idx)


def test_the_ops_pass_torchs_own_checks(alone):
    x, idx, weights = alone
    # The fourth check compares two runs, whose tickets differ.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.dispatch, (x.requires_grad_(), idx, weights, 8, None, None, True), test_utils=checks)
    rows, recv_idx, recv_weights, handle = dispatch(x.detach(), idx, weights)
    torch.library.opcheck(ops.combine_start, (rows, handle.ticket, False), test_utils=checks)
    torch.library.opcheck(ops.combine_backward, (x.detach(), handle.ticket, len(rows)), test_utils=checks)
    backward = (rows, recv_weights, recv_idx, handle.ticket, handle.link, len(x))
    torch.library.opcheck(ops.dispatch_backward, backward, test_utils=checks)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, idx, weights: (x[None], idx, weights), r"must be \[tokens, hidden\]"),
        (lambda x, idx, weights: (x[1:], idx, weights), r"x is \[23, 256\]"),
        (lambda x, idx, weights: (x, idx, weights[:, :2]), r"topk_weights \[24, 2\]"),
        (lambda x, idx, weights: (x, weights, idx), "signed integers"),
        (lambda x, idx, weights: (x, idx, None), "topk_weights is a NoneType"),
        (lambda x, idx, weights: (x.long(), idx, weights), "x is torch.int64"),
        (lambda x, idx, weights: (x.to("meta"), idx, weights), "x is on meta"),
        (lambda x, idx, weights: (x.repeat(1, 2), idx, weights), "dim is 512, .* 1 to 256"),
        (lambda x, idx, weights: (x, idx.repeat(1, 2), weights.repeat(1, 2)), "top_k is 6, .* 1 to 3"),
        (lambda x, idx, weights: (x, idx + 1, weights), "expert ids below 8"),
        (lambda x, idx, weights: (x, idx - 1, weights), "expert ids below 8"),
    ],
)
def test_dispatch_explains_bad_arguments(alone, spoil, message):
    with pytest.raises(InputError, match=message):
        dispatch(*spoil(*alone))


def refuse_on_one_rank(backend, env):
    """Returns the errors, and whether a call after each of them is right."""
    rank = dist.get_rank()
    x, idx, weights = randn(rank, 49, 256).bfloat16(), torch.arange(49)[:, None] % 8, torch.ones(49, 1)
    fine = x[:48], idx[:48], weights[:48]
    spoilt = [(x[:48], idx[:48], None), (x[:48], idx[:48] + 1, weights[:48]), (x[:48].repeat(1, 2), *fine[1:])]
    errors = []
    with (
        logging_calls(env),
        mock.patch.object(ops, "LOOK_EVERY_S", 0.05),
        started(backend, num_tokens=16, max_tokens=48),
    ):
        for arguments in spoilt + [(x, idx, weights)] * (backend == "deepep-v2"):
            with pytest.raises(InputError) as caught:
                dispatch(*(arguments if rank == 1 else fine))
            errors.append(str(caught.value))
            rows, *_, handle = dispatch(*fine)
            assert torch.equal(combine(rows, handle), fine[0])
    return errors


@pytest.mark.parametrize("job", ["torch-2", "v1-2", "v2-4"])
def test_input_that_one_rank_refuses_is_an_error_on_all(ranks, tmp_path, job):
    log = CallLog(tmp_path)
    first, *others = run_on(ranks, job, refuse_on_one_rank, log.env)
    assert all(errors == first for errors in others)
    causes = ["NoneType", "ids below 8", "dim is 512"] + [
        "49 tokens, and DeepEP's buffer was built for max_tokens = 48"
    ] * (job == "v2-4")
    for message, cause in zip(first, causes, strict=True):
        assert message.startswith("on rank 1: ") and cause in message
    assert not log.events("violation")


def four_experts(backend):
    rank, size = dist.get_rank(), dist.get_world_size()
    idx = (torch.arange(TOKENS)[:, None] + torch.arange(3)) % 4
    idx[0, 1] = -1
    with started(backend) as dtype, mock.patch.object(ops, "logger") as logger:
        x = torch.ones(TOKENS, 256, dtype=dtype)
        rows, local, _, handle = dispatch(x, idx, torch.ones(TOKENS, 3), num_experts=4)
        gain = ((local + 1 + rank * 4 // size) * (local >= 0)).sum(1, keepdim=True)
        assert torch.equal(combine(rows * gain, handle), x * (idx + 1).sum(1, keepdim=True))
        assert handle.counts.tolist() == (size * idx[idx >= 0].bincount()).chunk(size)[rank].tolist()
        for ids in [idx + 4] * 3:
            dispatch(x, ids, torch.ones(TOKENS, 3))
        assert not logger.warning.called
        dispatch(x, idx, torch.ones(TOKENS, 3))
        assert logger.warning.call_count == (rank == 0)
        with pytest.raises(InputError, match="num_experts"):
            for ids in [idx + 4, idx] * 30:  # layers of both sizes take turns
                dispatch(x, ids, torch.ones(TOKENS, 3))


@pytest.mark.parametrize("job", ["torch-2", "v1-2", "v2-4"])
def test_a_layer_with_fewer_experts_is_routed_rightly_if_it_says_so_and_else_stopped(ranks, job):
    run_on(ranks, job, four_experts)


def collapsed_router(backend):
    with started(backend) as dtype:
        x, idx = torch.ones(TOKENS, 256, dtype=dtype), torch.tensor([[0, 3]] * TOKENS)
        for _ in range(16):
            rows, *_, handle = dispatch(x, idx, torch.ones(TOKENS, 2))
        return torch.equal(combine(rows, handle), x)


def test_a_router_that_prefers_some_low_experts_is_not_stopped(ranks):
    assert all(run_on(ranks, "torch-2", collapsed_router))


@pytest.mark.parametrize(
    ("counts", "suspected"),
    [([9, 9, 9, 9, 0, 0, 0, 0], 4), ([1, 2, 0, 0] + [0] * 4, 0), ([900] * 7 + [0], 0), ([0] * 8, 0)],
)
def test_few_tokens_or_an_idle_expert_do_not_point_to_a_smaller_layer(counts, suspected):
    assert ops.suspected_experts(counts, 2) == suspected


@pytest.mark.parametrize(("num_experts", "message"), [(16, "up to 8"), (0, "up to 8"), (4.0, "is 4.0"), (4, "below 4")])
def test_dispatch_checks_the_stated_expert_count(alone, num_experts, message):
    with pytest.raises(InputError, match=message):
        dispatch(*alone, num_experts=num_experts)


def test_max_tokens_must_hold_the_tuned_size():
    with (
        pytest.raises(InputError, match="max_tokens = 63 is less than num_tokens = 64"),
        started("torch", max_tokens=63),
    ):
        pass
    batch = {"local_batch_size": 2, "seq_len": 32}
    with pytest.raises(InputError, match="max_tokens = 63 is less than the 64 tokens"):
        epautotune.setup({"model": SHAPE, "training": batch, "deepep": {"max_tokens": 63}})


def test_combine_explains_bad_arguments(alone):
    rows, *_, handle = dispatch(*alone)
    with pytest.raises(InputError, match="dispatch delivered"):
        combine(rows[1:], handle)
    with pytest.raises(InputError, match="fourth value"):
        combine(handle, rows)
    pending = combine(rows, handle, overlap=True)
    assert torch.equal(pending.wait(plus=alone[0]), combine(rows, handle) + alone[0])
    with pytest.raises(RunError, match="only once"):
        pending.wait()


def test_dispatch_before_setup_says_what_to_call():
    with pytest.raises(RunError, match=r"epautotune\.setup"):
        epautotune.dispatch(*problem(0, 1)[:3])
