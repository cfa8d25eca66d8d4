"""`enable()`: tuning inside a framework that is told nothing, on the double."""

import contextlib
import logging
import re
from unittest import mock

import pytest
import torch.distributed as dist

import epautotune
from epautotune.files import MB
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.frameworks import glue
from tests.support.deep_ep_env import CallLog
from tests.tuning import planted

SEARCH = {"num_sms": [32], "dispatch_nvl_chunk": [8, 16], "combine_nvl_chunk": [2, 8], "objective": "transfer"}
HURRIED = SEARCH | {"budget_s": 0.01}


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def switched_on(scene, cache, env, release="1", search=SEARCH, **deepep):
    """Run a scene under `enable`, and return the log and the metrics."""
    handler, logger = Lines(), logging.getLogger("epautotune")
    logger.addHandler(handler)
    with fresh_deep_ep(release, env):
        try:
            epautotune.enable({"deepep": {"cache_dir": str(cache), "search": search, **deepep}})
            scene()
            return "\n".join(handler.lines), epautotune.metrics()
        finally:
            epautotune.shutdown()
            logger.removeHandler(handler)


def in_trainer(log, *events, **fields):
    pid = log.events("buffer", rank=0)[0]["pid"]
    return log.events(*events, pid=pid, **fields)


def settings_of(calls):
    return [(call["num_sms"], call.get("nvl_chunk", call.get("num_qps"))) for call in calls]


def v1_steps():
    framework = glue.V1()
    framework.step().step()


def test_v1_ends_on_the_optimum_with_one_buffer_and_a_second_start_has_no_child(ranks, tmp_path):
    log = planted.slow_elsewhere(tmp_path)
    (said, metrics), _ = ranks(2).run(switched_on, v1_steps, tmp_path / "cache", log.env)
    assert "DeepEP V1, 2 ranks x 8 tokens, hidden 256, top-2 of 4. The job's own setting is 20 SMs" in said
    assert re.search(r"costs \d+ MB more buffer", said)
    assert settings_of(in_trainer(log, "dispatch", "combine")) == [(32, 16), (32, 8)] * 4
    assert (len(in_trainer(log, "buffer")), log.events("violation")) == (1, [])
    assert (metrics["epautotune/num_sms"], metrics["epautotune/gain"] > 0.5) == (32, True)

    again = CallLog(tmp_path)
    (said, _), _ = ranks(2).run(switched_on, v1_steps, tmp_path / "cache", again.env)
    assert "source=cache" in said
    assert len({event["pid"] for event in again.events()}) == len(again.events("buffer")) == 2
    assert set(settings_of(again.events("dispatch", "combine"))) == {(32, 16), (32, 8)}
    assert not again.events("violation")

    # The entry serves beside other shapes, which here have no time to tune.
    wider = CallLog(tmp_path)
    (said, _), _ = ranks(2).run(switched_on, two_widths, tmp_path / "cache", wider.env, search=HURRIED)
    used = {(call["hidden"], call["num_sms"]) for call in wider.events("dispatch", "combine")}
    assert (used, len(wider.events("buffer")), wider.events("violation")) == ({(256, 32), (384, 20)}, 2, [])
    assert said.count("tuning did not finish") == 1

    # It serves a rank with no tokens too, but no Buffer that was built without room for it.
    (_, metrics), _ = ranks(2).run(switched_on, idle_rank, tmp_path / "cache", {})
    assert metrics["epautotune/source"] == "cache"
    (said, metrics), _ = ranks(2).run(switched_on, on_a_full_gpu, tmp_path / "cache", {})
    assert (metrics["epautotune/source"], "could not be checked (too little GPU memory" in said) == ("default", True)
    for scene in (failing_last, losing_the_store):
        late = CallLog(tmp_path)
        ranks(2).run(switched_on, scene, tmp_path / "cache", late.env)
        ends = {late.events("dispatch", rank=rank)[-1]["num_sms"] for rank in (0, 1)}
        assert (ends, late.events("violation")) == ({20 if scene is failing_last else 32}, [])
    early = CallLog(tmp_path)
    ranks(2).run(enabled_late, tmp_path / "cache", early.env)
    assert ({call["num_sms"] for call in early.events("dispatch")}, early.events("violation")) == ({20}, [])
    assert len(list((tmp_path / "cache" / "entries").iterdir())) == 1


def two_widths():
    framework = glue.V1()
    for framework.hidden in (256, 384, 256, 384):
        framework.step()


def idle_rank():
    glue.V1(tokens=8 * dist.get_rank()).step()


def failing_last():
    with mock.patch(
        "epautotune.tuning.session.Session.announce", side_effect=OSError("disk full")
    ):  # on the lead alone
        v1_steps()


def losing_the_store():
    framework = glue.V1().step()
    with mock.patch("epautotune.cluster.channel.dist.PrefixStore") as store:
        store.return_value.add.side_effect = dist.DistNetworkError("gone")
        for _ in range(4):
            framework.step()


def enabled_late(cache, env):
    with fresh_deep_ep("1", env):
        framework = glue.V1().step()
        epautotune.enable({"deepep": {"cache_dir": str(cache), "search": HURRIED}})
        framework.step().step()
        epautotune.shutdown()


def v2_steps():
    glue.V2(num_sms=12).step().step()


@pytest.mark.parametrize("release", ["2.1", pytest.param("2.5", marks=pytest.mark.slow)])
def test_v2_is_measured_against_the_frameworks_own_sms(ranks, tmp_path, release):
    log = CallLog(tmp_path, [{"when": {"event": ["dispatch", "combine"], "num_sms": [*range(32)]}, "ms": 25}])
    for source in ("tuned", "cache"):
        (_, metrics), _ = ranks(2).run(switched_on, v2_steps, tmp_path / "cache", log.env, release)
        assert [metrics[f"epautotune/{name}"] for name in ("source", "num_sms", "baseline_num_sms")] == [source, 32, 12]
    assert {call["num_sms"] for call in in_trainer(log, "dispatch", "combine")} == {32}
    assert not log.events("violation")


def own_config_steps():
    import deep_ep

    glue.V1(deep_ep.Config(24, 12, 256)).step().step()


@pytest.mark.parametrize(("own_ms", "then"), [(0, [(24, 12)] * 4), (50, [(32, 16), (32, 8)] * 2)])
@pytest.mark.slow
def test_a_config_of_the_frameworks_own_is_the_baseline_and_stays_for_the_pass_in_flight(ranks, tmp_path, own_ms, then):
    calls = {"event": ["dispatch", "combine"]}
    delays = [(calls | {"num_sms": 24}, own_ms), (calls | {"num_sms": [20, 32]}, 15), (calls | {"num_sms": 20}, 25)]
    delays += [({"event": "dispatch", "nvl_chunk": 8}, 25), ({"event": "combine", "nvl_chunk": 2}, 25)]
    log = CallLog(tmp_path, [{"when": when, "ms": ms} for when, ms in delays])
    (said, _), _ = ranks(2).run(switched_on, own_config_steps, tmp_path / "cache", log.env)
    assert "own setting is 24 SMs" in said
    assert settings_of(in_trainer(log, "dispatch", "combine")) == [(24, 12)] * 4 + then, said


def v2_default_steps():
    glue.V2().step().step()


@pytest.mark.parametrize(
    ("release", "scene", "num_sms"),
    [("1", v1_steps, 28), ("1", own_config_steps, 24), ("2.1", v2_default_steps, 28), ("2.1", v2_steps, 12)],
)
def test_a_stated_baseline_replaces_deep_eps_default_alone_even_untuned(ranks, tmp_path, release, scene, num_sms):
    log = CallLog(tmp_path)
    (_, metrics), _ = ranks(2).run(switched_on, scene, tmp_path / "cache", log.env, release, num_sms=28, autotune=False)
    assert {call["num_sms"] for call in log.events("dispatch", "combine")} == {num_sms}
    assert metrics.get("epautotune/num_sms") == (28 if num_sms == 28 else None)
    assert (len(log.events("buffer")), log.events("violation")) == (2, [])


def test_the_room_stays_within_max_buffer_mb(ranks, tmp_path):
    sizes = []
    for limit in ({}, {"max_buffer_mb": 24}):
        log = CallLog(tmp_path)
        ranks(2).run(switched_on, v1_steps, tmp_path, log.env, search=HURRIED | {"num_sms": [32, 128]} | limit)
        sizes.append(log.events("buffer")[0]["nvl_bytes"])
    assert 20 * MB < sizes[1] <= 24 * MB < sizes[0]


def test_with_too_little_memory_the_baseline_stays(ranks, tmp_path):
    (said, metrics), _ = ranks(2).run(switched_on, on_a_full_gpu, tmp_path, {})
    assert (metrics["epautotune/source"], "`epautotune tune " in said) == ("default", True)


def on_a_full_gpu():
    def start(pool):
        pool.free_bytes = -1000

    with mock.patch("epautotune.workers.pool.WorkerPool.start", start):
        v1_steps()


def without_topk_idx():
    buffer, (x, chosen, _, expected) = glue.V1().get_buffer(), glue.routing(256)
    for _ in range(2):
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(chosen, 4)
        rows, *_, handle, _ = buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert)
        assert buffer.combine(rows, handle)[0].equal(expected)


def failing_on_one_rank():
    fault = mock.patch("epautotune.frameworks.shape._routing_of", side_effect=[TypeError("odd")], autospec=True)
    with fault if dist.get_rank() == 1 else contextlib.nullcontext():
        v1_steps()


@pytest.mark.parametrize(("scene", "cause"), [(without_topk_idx, "without topk_idx"), (failing_on_one_rank, "odd")])
def test_what_cannot_be_learnt_costs_one_warning(ranks, tmp_path, scene, cause):
    log = CallLog(tmp_path)
    (said, _), _ = ranks(2).run(switched_on, scene, tmp_path, log.env)
    assert (said.count("keeps its own settings"), cause in said) == (1, True)
    assert {call["num_sms"] for call in log.events("dispatch", "combine")} == {20}


def v2_told_nothing():
    with mock.patch.object(glue.V2, "_sms", return_value=0):
        v2_default_steps()


@own_double_only
@pytest.mark.parametrize(("scene", "num_sms"), [(v2_steps, 12), (v2_told_nothing, 28)])
def test_a_formula_that_divides_by_zero_does_no_harm(ranks, tmp_path, scene, num_sms):
    log = CallLog(tmp_path)
    env = log.env | {"DEEP_EP_STANDIN_FORMULA": "fail"}
    ranks(2).run(switched_on, scene, tmp_path, env, "2.1", num_sms=28, autotune=False)
    assert {call["num_sms"] for call in log.events("dispatch", "combine")} == {num_sms}
