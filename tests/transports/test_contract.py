"""The contract on every back end: over gloo with the test double."""

import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist

from epautotune.errors import InputError, RunError
from epautotune.space.settings import Pair
from epautotune.space.target import Gpu, Target, Workload
from epautotune.transports.protocol import open_backend
from epautotune.transports.registry import transport_named
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.support.deep_ep_env import CallLog
from tests.transports.contract import CASES, check

CPU = torch.device("cpu")
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def target_for(backend, release, size, nodes=1, **shape):
    shape = {"hidden": 256, "num_experts": 4 * size, "top_k": 3, "num_tokens": 37, **shape}
    return Target(transport_named(backend), release, Gpu("H100", 132), Workload(num_ranks=size, **shape), nodes)


def pairs_for(target, chunked=True):
    """Forward and backward settings in which all four calls differ. The backward num_sms must lose to the route's."""
    default = target.default()
    if not chunked:
        return default, default
    if target.transport.name == "hybrid-ep":  # a route fixes the chunks too
        return Pair(
            default.dispatch.replace(num_sms=5, chunk=32), default.combine.replace(num_sms=12, chunk=128)
        ), default
    knob, values = ("num_qps", (0, 5, 7, 9)) if target.transport.name == "deepep-v2" else ("nvl_chunk", (7, 2, 3, 5))
    sms = 32 if target.transport.name == "deepep-v1" else 6  # above V1's default queue pairs
    settings = [
        setting.replace(num_sms=num_sms, **{knob: value})
        for setting, num_sms, value in zip([*default, *default], (sms, sms, 4, 4), values, strict=True)
    ]
    return Pair(*settings[:2]), Pair(*settings[2:])


def opened(target, group, device=CPU):
    return open_backend(target, group, device, target.size(itertools.chain(*pairs_for(target))))


def run_contract(target, case, group, device=CPU, chunked=True):
    backend = opened(target, group, device)
    check(backend, case, *pairs_for(target, chunked))
    backend.close()


def on_gloo(target, case, chunked):
    run_contract(target, case, dist.group.WORLD, chunked=chunked)


def on_double(target, case, env):
    with fresh_deep_ep(target.release, env, ranks_per_host=target.workload.num_ranks // target.num_nodes):
        run_contract(target, case, dist.group.WORLD)


@every_case
def test_torch_in_one_process(case):
    run_contract(target_for("torch", "", 1), case, None)


@every_case
@pytest.mark.parametrize("chunked", [False, True], ids=["unchunked", "chunked"])
@pytest.mark.parametrize("size", [2, 4])
def test_torch(ranks, size, chunked, case):
    ranks(size).run(on_gloo, target_for("torch", "", size), case, chunked)


@every_case
@pytest.mark.parametrize(
    ("backend", "release", "size", "nodes"),
    [
        *[("deepep-v1", release, size, 1) for size in (2, 4) for release in ("1.2.1", "1", "2.1")],
        *[("deepep-v2", release, size, nodes) for size, nodes in ((2, 1), (4, 2)) for release in ("2.1", "2.5")],
        *[pytest.param("deepep-v1", release, 8, 1, marks=pytest.mark.slow) for release in ("1.2.1", "1")],
        *[pytest.param("deepep-v1", release, 16, 2, marks=pytest.mark.ranks16) for release in ("1.2.1", "1", "2.1")],
        pytest.param("deepep-v2", "2.5", 16, 2, marks=pytest.mark.ranks16),
    ],
)
def test_deepep_on_the_double(ranks, tmp_path, backend, release, size, nodes, case):
    log, target = CallLog(tmp_path), target_for(backend, release, size, nodes)
    ranks(size).run(on_double, target, case, log.env)

    assert log.events("violation") == []
    assert len(log.events("buffer")) == len(log.events("destroy")) == size
    calls = log.events("dispatch", "combine")
    assert len(calls) == 4 * size * case.routes
    forward, backward = pairs_for(target)
    for call in calls:
        is_backward = call["cached"] if call["event"] == "dispatch" else call["with_topk"]
        setting = getattr(backward if is_backward else forward, call["event"]).replace(num_sms=forward.num_sms)
        knobs = {knob: value for knob, value in setting.knobs.items() if value}
        assert {knob: call[knob] for knob in knobs} == knobs
        assert call["asynchronous"] == case.overlap


@every_case
@pytest.mark.parametrize(("size", "domains"), [(2, 1), (4, 1), (4, 2)])
def test_hybrid_ep_on_the_double(ranks, tmp_path, size, domains, case):
    log, target = CallLog(tmp_path), target_for("hybrid-ep", "hybrid", size, domains)
    ranks(size).run(on_double, target, case._replace(fp8=False), log.env)  # which it refuses

    assert log.events("violation") == []
    assert [buffer["domain"] for buffer in log.events("buffer")] == [size // domains] * size
    calls = log.events("dispatch", "combine")
    assert len(calls) == 4 * size * case.routes
    in_force = {(call["event"], call["num_sms"], call["chunk"]) for call in calls}
    assert in_force == {("dispatch", 5, 32), ("combine", 12, 128)}


@pytest.mark.parametrize("hidden", [6144, 7168, 8192])
def test_v2_sends_fp8_forward_and_bf16_backward_across_nodes(ranks, hidden):
    """Wide rows get fewer channels per SM in BF16 than in FP8, and a handle takes only its own channel count."""
    target = target_for("deepep-v2", "2.1", 2, 2, hidden=hidden, num_tokens=4, num_experts=128, top_k=8, fp8=True)
    ranks(2).run(on_double, target, CASES["fp8"], {})


def test_v2_learns_the_nodes_and_the_formula_from_its_buffer(ranks):
    target = target_for("deepep-v2", "2.5", 4, 2)
    learned = ranks(4).run(learned_by_v2, dataclasses.replace(target, num_nodes=1), ranks_per_host=2)
    assert {(each.num_nodes, each.default().num_sms, num_qps) for each, num_qps in learned} == {(2, 8, 129)}


@own_double_only
def test_v2_has_a_default_when_the_formula_fails(ranks):
    learned = ranks(2).run(learned_by_v2, target_for("deepep-v2", "2.1", 2), formula="fail")
    assert [each.default().num_sms for each, _ in learned] == [20] * 2


def learned_by_v2(target, **settings):
    with fresh_deep_ep(target.release, **settings):
        backend = opened(target, dist.group.WORLD)
        num_qps = backend.buffer.num_allocated_qps
        backend.close()
        return backend.target, num_qps


def overreach(target, env, error, match, tokens, **knobs):
    with fresh_deep_ep(target.release, env):
        backend, work = opened(target, dist.group.WORLD), target.workload
        x, ids = torch.zeros(tokens, work.hidden, dtype=torch.bfloat16), torch.full((tokens, work.top_k), -1)
        with pytest.raises(error, match=match):
            backend.dispatch(x, ids, ids.float(), target.default().dispatch.replace(**knobs))
        check(backend, CASES["plain"], *pairs_for(target))
        backend.close()


def test_v1_keeps_a_setting_that_outgrows_its_buffer_from_deepep(ranks, tmp_path):
    log = CallLog(tmp_path)
    ranks(2).run(overreach, target_for("deepep-v1", "1", 2), log.env, RunError, "Buffer has", 4, num_sms=34)
    assert log.events("violation") == []


def test_v2_keeps_more_tokens_than_its_buffer_holds_from_deepep(ranks, tmp_path):
    log = CallLog(tmp_path)
    ranks(2).run(overreach, target_for("deepep-v2", "2.5", 2), log.env, InputError, "max_tokens", 38)
    assert log.events("violation") == []


def settle_after_one_call(target, env):
    with fresh_deep_ep(target.release, env):
        backend, ids = opened(target, dist.group.WORLD), torch.tensor([[0, 1, 7]])
        backend.dispatch(torch.ones(1, 256, dtype=torch.bfloat16), ids, ids.float(), pairs_for(target)[0].dispatch)
        with pytest.raises(RuntimeError, match="CUDA error"):
            backend.settle()


@own_double_only
@pytest.mark.parametrize(("backend", "release"), [("deepep-v1", "1"), ("deepep-v2", "2.1")])
def test_settle_surfaces_a_late_trap(ranks, tmp_path, backend, release):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch"}, "kind": "late_trap"}])
    ranks(2).run(settle_after_one_call, target_for(backend, release, 2), log.env)
