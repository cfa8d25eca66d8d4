"""`enable()`: tuning inside a framework that is told nothing, on the double."""

import logging
import re

import pytest
import torch.distributed as dist

import epautotune
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.support.deep_ep_env import CallLog
from tests.tuning import planted

SEARCH = {"num_sms": [32], "dispatch_nvl_chunk": [8, 16], "combine_nvl_chunk": [2, 8], "objective": "transfer"}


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


def v2_steps():
    glue.V2(num_sms=12).step().step()


@pytest.mark.parametrize("release", ["2.1", pytest.param("2.5", marks=pytest.mark.slow)])
def test_v2_is_measured_against_the_frameworks_own_sms(ranks, tmp_path, release):
    log = CallLog(tmp_path, [{"when": {"event": ["dispatch", "combine"], "num_sms": {"max": 31}}, "ms": 25}])
    for source in ("tuned", "cache"):
        (_, metrics), _ = ranks(2).run(switched_on, v2_steps, tmp_path / "cache", log.env, release)
        assert [metrics[f"epautotune/{name}"] for name in ("source", "num_sms", "baseline_num_sms")] == [source, 32, 12]
    assert {call["num_sms"] for call in in_trainer(log, "dispatch", "combine")} == {32}
    assert not log.events("violation")


def own_config_steps():
    import deep_ep

    glue.V1(deep_ep.Config(24, 12, 256)).step().step()


@pytest.mark.parametrize(("own_ms", "then"), [(0, [(24, 12)] * 4), (50, [(32, 16), (32, 8)] * 2)])
def test_a_config_of_the_frameworks_own_is_the_baseline_and_stays_for_the_pass_in_flight(ranks, tmp_path, own_ms, then):
    calls = {"event": ["dispatch", "combine"]}
    delays = [(calls | {"num_sms": 24}, own_ms), (calls | {"num_sms": [20, 32]}, 15), (calls | {"num_sms": 20}, 25)]
    delays += [({"event": "dispatch", "nvl_chunk": 8}, 25), ({"event": "combine", "nvl_chunk": 2}, 25)]
    log = CallLog(tmp_path, [{"when": when, "ms": ms} for when, ms in delays])
    (said, _), _ = ranks(2).run(switched_on, own_config_steps, tmp_path / "cache", log.env)
    assert "own setting is 24 SMs" in said
    assert settings_of(in_trainer(log, "dispatch", "combine")) == [(24, 12)] * 4 + then, said


def test_a_failed_tune_keeps_the_frameworks_settings_and_writes_a_config_that_fills_the_cache(ranks, tmp_path):
    log = CallLog(tmp_path)
    search = SEARCH | {"budget_s": 0.01}
    (said, _), _ = ranks(2).run(switched_on, v1_steps, tmp_path / "cache", log.env, search=search)
    assert {num_sms for num_sms, _ in settings_of(log.events("dispatch", "combine"))} == {20}

    config = re.search(r"`epautotune tune (\S+)`", said)[1]
    ranks(2).run(tune_apart, config, planted.slow_elsewhere(tmp_path).env)
    (_, metrics), _ = ranks(2).run(switched_on, v1_steps, tmp_path / "cache", {}, search=search)
    assert (metrics["epautotune/source"], metrics["epautotune/num_sms"]) == ("cache", 32)


def tune_apart(config, env):
    with fresh_deep_ep("1", env):
        epautotune.setup(config, dist.group.WORLD)
        epautotune.shutdown()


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
