"""The double is only worth its refusals and its faults, so each kind is shown to happen."""

import contextlib
import importlib
import pickle

import pytest
import torch
import torch.distributed as dist

from tests.double.deep_ep import _rules
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.support.deep_ep_env import CallLog

IDS = [[0, 3], [1, 2], [2, -1]]  # on 2 ranks with 4 experts


def rows(value=1.0, hidden=256):
    return torch.full((len(IDS), hidden), value, dtype=torch.bfloat16)


class V1:
    def __init__(self, deep_ep):
        self.config = deep_ep.Config
        self.buffer = deep_ep.Buffer(dist.group.WORLD, 2**26, explicitly_destroy=True)

    def dispatch(self, x=None, ids=IDS, **options):
        ids = torch.tensor(ids)
        per_rank, _, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(ids, 4)
        x = rows() if x is None else x
        return self.buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, ids.float(), **options)

    def round_trip(self, **options):
        x, *_, handle, _ = self.dispatch()
        return self.buffer.combine(x, handle, **options)


class V2:
    def __init__(self, deep_ep):
        buffer_class = getattr(deep_ep, "EPBuffer", None) or deep_ep.ElasticBuffer
        self.buffer = buffer_class(dist.group.WORLD, num_max_tokens_per_rank=3, hidden=8192, explicitly_destroy=True)

    def dispatch(self, x=None, ids=IDS, **options):
        return self.buffer.dispatch(rows() if x is None else x, torch.tensor(ids), num_experts=4, **options)

    def fp8_then_bf16(self):
        payload = rows(hidden=8192).to(torch.float8_e4m3fn), torch.ones(3, 64)
        handle = self.buffer.dispatch(payload, torch.arange(24).view(3, 8), num_experts=128, num_sms=4)[3]
        self.buffer.dispatch(rows(hidden=8192), handle=handle, num_sms=4)


@contextlib.contextmanager
def playing(api, release, env, **settings):
    with fresh_deep_ep(release, env, **settings):
        yield api(importlib.import_module("deep_ep"))


MISTAKES = {
    "other num_sms than the handle's": (V1, "1", "exc", lambda v1: v1.round_trip(config=v1.config(8))),
    "queues beyond the buffer": (V1, "1", "exc", lambda v1: v1.dispatch(config=v1.config(128, 6, 4096))),
    "strided rows": (V1, "2.1", "exc", lambda v1: v1.dispatch(rows(hidden=512)[:, ::2])),
    "hidden 8192": (V1, "1", "trap", lambda v1: v1.dispatch(rows(hidden=8192), config=v1.config(2))),
    "combine without slack": (V1, "1.2.1", "hang", lambda v1: v1.round_trip(config=v1.config(20, 235))),
    "ranks that disagree": (V1, "1", "hang", lambda v1: v1.dispatch(config=v1.config(20, 4 + dist.get_rank()))),
    "an expert named twice": (V2, "2.1", "trap", lambda v2: v2.dispatch(ids=[[1, 1]] * 3)),
    "too many queue pairs": (V2, "2.5", "exc", lambda v2: v2.dispatch(num_qps=130)),
    "no num_sms with a handle": (V2, "2.1", "exc", lambda v2: v2.buffer.dispatch(rows(), handle=v2.dispatch()[3])),
    "other channels than the handle's": (V2, "2.5", "exc", V2.fp8_then_bf16),
}


def make_mistake(name, env):
    api, release, kind, mistake = MISTAKES[name]
    with playing(api, release, env, ranks_per_host=2 if api is V1 else 1) as session:
        session.dispatch()
        with pytest.MonkeyPatch.context() as patch, pytest.raises((RuntimeError, AssertionError, TypeError)):
            patch.setattr("time.sleep", lambda seconds: None)  # a hang need not take its time
            mistake(session)
        with contextlib.nullcontext() if kind == "exc" else pytest.raises(RuntimeError, match="CUDA error"):
            session.dispatch()


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_and_only_a_host_error_leaves_the_buffer_usable(ranks, tmp_path, name):
    log = CallLog(tmp_path)
    ranks(2).run(make_mistake, name, log.env)
    assert [violation["kind"] for violation in log.events("violation")] == [MISTAKES[name][2]] * 2


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        ({}, None, ""),
        ({"num_sms": 32}, "trap", "queue pairs"),
        ({"num_sms": 48}, None, ""),
        ({"num_sms": 58}, "exc", "56"),
        ({"rdma_buffer": 1024}, "trap", "num_rdma_bytes"),
    ],
)
def test_limits_across_nodes(change, kind, text):
    knobs = _rules.Knobs(20, 36, 288, 20, 128)._replace(**change)
    allocation, traffic = _rules.Allocation(16, 2**30, 2**28, 24), _rules.Traffic("dispatch", True, 7168)
    broken = _rules.first_broken(_rules.v1_call(_rules.Machine("1", 148), allocation, knobs, traffic)) or (None, "")
    assert broken[0] == kind
    assert text in broken[1]


@pytest.mark.parametrize(
    ("release", "names"),
    [
        ("1.2.1", "Buffer Config utils.EventOverlap"),
        ("1", "Buffer Config topk_idx_t utils.EventOverlap"),
        ("2.1", "Buffer Config ElasticBuffer topk_idx_t"),
        ("2.5", "EPBuffer topk_idx_t"),
        ("hybrid", "Buffer Config HybridEPBuffer utils.EventOverlap"),
    ],
)
def test_exports(release, names):
    with fresh_deep_ep(release):
        deep_ep, utils = importlib.import_module("deep_ep"), importlib.import_module("deep_ep.utils")
    known = "Buffer", "Config", "ElasticBuffer", "EPBuffer", "HybridEPBuffer", "topk_idx_t"
    found = [name for name in known if hasattr(deep_ep, name)]
    assert found + ["utils.EventOverlap"] * hasattr(utils, "EventOverlap") == names.split()


def build_across_hosts(release, options):
    with fresh_deep_ep(release, ranks_per_host=1):
        try:
            importlib.import_module("deep_ep").Buffer(dist.group.WORLD, 2**20, **options)
        except (RuntimeError, TypeError) as error:
            return str(error)
    return "built"


@own_double_only
@pytest.mark.parametrize(
    ("release", "flag", "outcome"),
    [
        ("1", "use_fabric", "built"),
        ("hybrid", "use_fabric", "built"),
        ("2.1", "allow_mnnvl", "built"),
        ("1", "allow_mnnvl", "invalid resource handle"),
        ("1.2.1", "allow_mnnvl", "invalid resource handle"),
        ("1.2.1", "use_fabric", "unexpected keyword"),
        ("2.1", "use_fabric", "unexpected keyword"),
    ],
)
def test_v1_spans_hosts_only_with_fabric_memory(ranks, release, flag, outcome):
    assert all(outcome in said for said in ranks(2).run(build_across_hosts, release, {flag: True}))


def formula(release, overlap):
    with fresh_deep_ep(release):
        deep_ep = importlib.import_module("deep_ep")
        buffer_class = getattr(deep_ep, "EPBuffer", None) or deep_ep.ElasticBuffer
        return buffer_class(dist.group.WORLD, 2**21, prefer_overlap_with_compute=overlap).get_theoretical_num_sms(64, 8)


@pytest.mark.parametrize("release", ["2.1", "2.5"])
def test_v2_takes_64_sms_unless_it_prefers_overlap(ranks, release):
    assert ranks(2).run(formula, release, True)[0] < ranks(2).run(formula, release, False)[0] == 64


def test_a_config_is_opaque():
    with fresh_deep_ep():
        config = importlib.import_module("deep_ep").Config(24)
    assert not hasattr(config, "num_sms")
    with pytest.raises(TypeError):
        pickle.dumps(config)


def read_before_waiting():
    with playing(V1, "1", {}) as v1:
        x, *_, event = v1.dispatch(async_finish=True)
        assert x.isnan().all()
        event.current_stream_wait()
        assert (x == 1).all()


def test_asynchronous_outputs_are_garbage_until_waited_on(ranks):
    ranks(2).run(read_before_waiting)


def use_what_is_not_modelled():
    with playing(V2, "2.1", {}) as v2, pytest.raises(NotImplementedError, match="do_expand"):
        v2.dispatch(do_expand=True)
    with playing(V1, "1", {}) as v1, pytest.raises(NotImplementedError, match="num_worst_tokens"):
        v1.dispatch(num_worst_tokens=8)


@own_double_only
def test_what_is_not_modelled_is_refused(ranks):
    ranks(2).run(use_what_is_not_modelled)


def four_dispatches(env):
    """For each call, the first column received or the error. Call n sends the value n, with an NVL chunk of n."""
    outcomes = []
    with playing(V1, "1", env) as v1:
        for value in (1, 2, 3, 4):
            try:
                outcomes.append(v1.dispatch(rows(value), config=v1.config(20, value))[0][:2, 0].tolist())
            except RuntimeError as error:
                outcomes.append(f"{type(error).__name__}: {error}")
    return outcomes


@own_double_only
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("corrupt", [[-3, 2], [-4, 3], [4, 4]]),
        ("stale", [[1, 2], [1, 3], [4, 4]]),
        ("raise", ["RuntimeError: DeepEP error", "RuntimeError: DeepEP error", [4, 4]]),
        ("oom", ["OutOfMemoryError", "OutOfMemoryError", [4, 4]]),
        ("busy", ["busy or unavailable", "busy or unavailable", [4, 4]]),
        ("trap", ["CUDA error", "CUDA error", "CUDA error"]),
        ("late_trap", [[2, 2], "CUDA error", "CUDA error"]),
    ],
)
def test_faults(ranks, tmp_path, kind, expected):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "nvl_chunk": {"min": 2, "max": 3}}, "kind": kind}])
    for outcomes in ranks(2).run(four_dispatches, log.env):
        for outcome, wanted in zip(outcomes, [[1, 1], *expected], strict=True):
            assert wanted in outcome if isinstance(wanted, str) else wanted == outcome
    assert log.events("violation") == []


@own_double_only
def test_a_fault_can_wait_and_fire_once_in_the_whole_job(ranks, tmp_path):
    fault = {"when": {"event": "dispatch"}, "kind": "corrupt", "after": 2, "once": str(tmp_path / "fired")}
    log = CallLog(tmp_path, faults=[fault])
    ranks(2).run(four_dispatches, log.env)
    assert [fired["nvl_chunk"] for fired in log.events("fault")] == [3]


def sleeps_of_v2(env):
    slept = []
    with playing(V2, "2.5", env, compile_s=7) as v2, pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.sleep", slept.append)
        for num_sms in (4, 4, 8):
            v2.dispatch(num_sms=num_sms)
    return slept


@own_double_only
def test_compiles_are_paid_once_and_delays_on_the_matching_ranks(ranks, tmp_path):
    log = CallLog(tmp_path, delays=[{"when": {"num_sms": [8], "rank": 1}, "ms": 250, "tail_ms": 500}])
    assert ranks(2).run(sleeps_of_v2, log.env) == [[7, 7, 7], [7, 7, 7, 0.25, 0.5]]  # one is the epilogue
