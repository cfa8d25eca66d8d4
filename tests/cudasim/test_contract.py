"""The back ends' contract and `apply`, on the simulated device under DeepEP's own Python files."""

import dataclasses
import gc
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import epautotune
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.protocol import Routing
from tests.cudasim.environment import SimRanks, sim_env
from tests.cudasim.extension.wire import recent_calls
from tests.frameworks import glue, winners
from tests.frameworks.scenes import apply
from tests.support.deep_ep_env import CallLog
from tests.transports.contract import CASES, check
from tests.transports.test_contract import opened, pairs_for, target_for

pytestmark = pytest.mark.cudasim
# The last has dropped ids, unequal token counts, FP8 and overlap, each of which the double also runs alone.
NAMES = ["plain", "rank-receives-nothing", "nothing-is-sent", "rank-has-no-tokens", "live-routes"]
each_case = pytest.mark.parametrize("case", [CASES[name] for name in NAMES], ids=NAMES)
v1_apis = pytest.mark.parametrize("api", ["v1", "2.1"])
v2_apis = pytest.mark.parametrize("api", ["2.1", "2.5"])
RELEASE = {"v1": "1", "2.1": "2.1", "2.5": "2.5"}


def shared_ranks(size):
    """Yields `run(api, nodes, function, *args)`. The ranks start once, and import DeepEP afresh for each call."""
    pool = SimRanks(size, sim_env("v1", gpus=size))

    def run(api, nodes, function, *args, env=None):
        env = sim_env(api, gpus=size, ranks_per_host=size // nodes) | (env or {})
        return pool.run(with_deep_ep, env, function, *args)

    yield run
    pool.stop()


@pytest.fixture(scope="class")
def on_four():
    yield from shared_ranks(4)


@pytest.fixture(scope="class")
def on_sixteen():
    yield from shared_ranks(16)


def with_deep_ep(env, function, *args):
    for name in [name for name in sys.modules if name.startswith(("deep_ep", "hybrid_ep"))]:
        del sys.modules[name]
    recent_calls.clear()
    path = [*env["PYTHONPATH"].split(os.pathsep), *(entry for entry in sys.path if "deep_ep-" not in entry)]
    with mock.patch.dict(os.environ, env), mock.patch.object(sys, "path", path):
        return function(*args)


def gpu():
    return torch.device("cuda", torch.cuda.current_device())


def glue_on_gpu():
    routing = glue.routing
    return mock.patch.object(glue, "routing", lambda *args: [tensor.to(gpu()) for tensor in routing(*args)])


def moves():
    return [call for call in recent_calls if call["op"] in ("dispatch", "combine")]


def run_contract(target, case):
    assert find_deep_ep(target.transport.name).release == target.release
    backend = opened(target, dist.group.WORLD, gpu())
    check(backend, case, *pairs_for(target))
    backend.close()
    return moves()


def assert_contract(run, api, target, case):
    """Also that each of a layer's four calls reached the extension with its own setting."""
    forward, backward = pairs_for(target)
    backward = list(backward.at(forward.num_sms))
    settings = [forward.dispatch] * case.routes + [forward.combine] * case.routes + backward * case.routes
    for calls in run(api, target.num_nodes, run_contract, target, case):
        for call, setting in zip(calls, settings, strict=True):
            knobs = {knob: value for knob, value in setting.knobs.items() if value} | {"op": setting.op}
            assert {knob: call[knob] for knob in knobs} == knobs


def step_with(result):
    """A framework that knows nothing of epautotune takes a step, after `apply`."""
    with apply(result), glue_on_gpu():
        sys.modules["deep_ep"] = find_deep_ep(result["backend"]).module  # 2.5's package has another name
        (glue.V1 if result["backend"] == "deepep-v1" else glue.V2)().step()
    epautotune.shutdown()
    gc.collect()  # its buffer holds NVSHMEM
    return moves()


def assert_applied(run, api, nodes, result):
    for calls in run(api, nodes, step_with, result):
        assert [call["op"] for call in calls] == ["dispatch", "combine"] * 2
        for call in calls:
            assert {knob: call[knob] for knob in result[call["op"]]} == result[call["op"]]


def learned_by_v2(target, folder):
    with mock.patch.dict(os.environ, PATH=os.pathsep.join((folder, os.environ["PATH"]))):
        backend = opened(target, dist.group.WORLD, gpu())
    num_qps = backend.buffer.num_allocated_qps
    backend.close()
    return backend.target, num_qps


def read_too_early(target):
    backend, work = opened(target, dist.group.WORLD, gpu()), target.workload
    x = torch.ones(1, work.hidden, dtype=torch.bfloat16, device=gpu())
    ids = torch.arange(work.top_k, device=gpu())[None]
    received = backend.dispatch(x, ids, ids.float(), pairs_for(target)[0].dispatch).wait()
    combined = backend.combine(received.x, received.route, pairs_for(target)[0].combine, overlap=True)
    with pytest.raises(RuntimeError, match="stream race"):
        received.x.zero_()
    assert combined.wait()[0].equal(x)
    received.x.zero_()
    with pytest.raises(RuntimeError, match="x is on the GPU"):
        backend.redispatch(x.cpu(), received.route, pairs_for(target)[0].dispatch)
    backend.close()


def overlap_on_hybrid_ep(target):
    """It has no stream of its own, so the back end brings one, and all calls of a buffer share its memory."""
    backend, work, (pair, _) = opened(target, dist.group.WORLD, gpu()), target.workload, pairs_for(target)
    x = torch.ones(4, work.hidden, dtype=torch.bfloat16, device=gpu())
    chosen = torch.ones(4, work.num_experts, dtype=torch.bool, device=gpu())
    routing = Routing(None, None, chosen, chosen.float(), 4 * work.num_experts)
    backend.expect(*pair)
    pending = backend.dispatch_permuted(x, routing, None, overlap=True)
    with pytest.raises(RuntimeError, match="stream race"):
        x.zero_()
    with pytest.raises(RuntimeError, match="stream race"):
        backend.buffer.dispatch_with_permute(hidden=x, routing_map=chosen)
    rows, *_, handle = pending.wait()
    backend.dispatch_permuted(x, routing, handle, overlap=True)
    assert backend.combine_permuted(rows, None, handle, False).wait()[0].equal(x * work.num_experts)
    backend.close()


def too_few_queue_pairs():
    """Only the kernel checks them, and NVSHMEM takes their number from the environment."""
    buffer = find_deep_ep().module.Buffer(dist.group.WORLD, 2**28, 2**28, num_qps_per_rank=4, explicitly_destroy=True)
    with glue_on_gpu(), pytest.raises(RuntimeError, match=r"CUDA error.*queue pairs"):
        glue.V1(buffer=buffer).step()
    buffer.destroy()


class TestOnFourRanks:
    @each_case
    @v1_apis
    def test_v1_on_one_node(self, on_four, api, case):
        assert_contract(on_four, api, target_for("deepep-v1", RELEASE[api], 4), case)

    @each_case
    @pytest.mark.parametrize("nodes", [1, 2])
    @v2_apis
    def test_v2(self, on_four, api, nodes, case):
        assert_contract(on_four, api, target_for("deepep-v2", api, 4, nodes), case)

    @each_case
    @pytest.mark.parametrize("domains", [1, 2])
    def test_hybrid_ep(self, on_four, tmp_path, domains, case):
        log, target = CallLog(tmp_path), target_for("hybrid-ep", "hybrid", 4, domains)
        on_four("hybrid", domains, run_contract, target, case._replace(fp8=False), env=log.env)
        assert [buffer["domain"] for buffer in log.events("buffer")] == [4 // domains] * 4
        used = {(call["event"], call["num_sms"], call["chunk"]) for call in log.events("dispatch", "combine")}
        assert used == {(setting.op, setting.num_sms, setting.chunk) for setting in pairs_for(target)[0]}

    def test_hybrid_ep_orders_its_calls_across_streams(self, on_four):
        on_four("hybrid", 1, overlap_on_hybrid_ep, target_for("hybrid-ep", "hybrid", 4))

    @v2_apis
    def test_v2_sends_wide_rows_as_fp8_forward_and_bf16_backward_across_nodes(self, on_four, api):
        target = target_for("deepep-v2", api, 4, 2, hidden=7168, num_tokens=4, num_experts=128, top_k=8, fp8=True)
        assert_contract(on_four, api, target, CASES["fp8"])

    @pytest.mark.parametrize(("nic", "num_qps"), [("MT4129", 129), ("MT4131", 65)])
    @v2_apis
    def test_v2_learns_the_nodes_and_the_queue_pairs_from_its_buffer(self, on_four, tmp_path, api, nic, num_qps):
        ibstat = tmp_path / "ibstat"
        ibstat.write_text(f"#!/bin/sh\necho \"CA 'mlx5_0' CA type: {nic} Port 1: Rate: 400\"\n")
        ibstat.chmod(0o755)
        target = dataclasses.replace(target_for("deepep-v2", api, 4, 2), num_nodes=1)
        for learned, allocated in on_four(api, 2, learned_by_v2, target, str(tmp_path)):
            assert (learned.num_nodes, allocated) == (2, num_qps)
            assert learned.facts["formula_sms"] >= 4

    @pytest.mark.parametrize(("api", "backend"), [("v1", "deepep-v1"), ("2.1", "deepep-v2"), ("2.5", "deepep-v2")])
    def test_a_tensor_in_flight_or_on_the_host_is_refused(self, on_four, api, backend):
        on_four(api, 1, read_too_early, target_for(backend, RELEASE[api], 4))

    @v1_apis
    def test_apply_reaches_v1_on_one_node(self, on_four, api):
        assert_applied(on_four, api, 1, winners.V1)

    @v2_apis
    def test_apply_reaches_v2_across_nodes(self, on_four, api):
        assert_applied(on_four, api, 2, winners.V2)


@pytest.mark.ranks16
class TestV1AcrossNodes:
    @pytest.mark.parametrize(("api", "case"), [("v1", "live-routes"), ("2.1", "fp8"), ("2.1", "rank-has-no-tokens")])
    def test_the_contract(self, on_sixteen, api, case):
        assert_contract(on_sixteen, api, target_for("deepep-v1", RELEASE[api], 16, 2), CASES[case])

    @v1_apis
    def test_apply(self, on_sixteen, api):
        assert_applied(on_sixteen, api, 2, winners.V1)

    def test_too_few_queue_pairs_trap(self, on_sixteen):
        on_sixteen("v1", 2, too_few_queue_pairs)
