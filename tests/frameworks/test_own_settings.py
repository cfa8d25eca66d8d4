"""With no confirmed winner, or switched off, every way in leaves the framework its own settings."""

import os
import sys
import types
from unittest import mock

import pytest
import torch.distributed as dist

import epautotune
from epautotune.cli import run
from epautotune.frameworks.torchtitan import is_asked_for
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.frameworks.scenes import apply, play, setup, titan_start
from tests.frameworks.test_torchtitan_table import job
from tests.frameworks.test_vllm import load_plugin
from tests.frameworks.winners import V1, V2, changed, write


def against(result, num_sms):
    baseline = changed(result, num_sms=num_sms)
    return {**result, "source": "tuned", "baseline": {op: baseline[op] for op in ("dispatch", "combine")}}


KEPT = against(changed(V1, num_sms=20), 20)
GAIN = {"gain": {"value": 0.25, "low": 0.2, "high": 0.3, "rounds": 9}}


def run_nothing(path):
    with mock.patch.object(run, "Script") as script:
        run.run(types.SimpleNamespace(result=str(path), config=None, overrides=[], module=None, script=["train.py"]))
    script.return_value.run.assert_called_once()


def megatron(num_sms=32):
    import deep_ep

    deep_ep.Buffer.set_num_sms(num_sms)
    glue.V1().step()


def without_a_winner(way, path):
    if way == "autotune off":
        epautotune.apply(setup())
    elif way == "failed tune":
        with mock.patch("subprocess.Popen", side_effect=OSError("no more processes")):
            epautotune.apply(setup(autotune=True, cache_dir=str(path.parent / "cache")))
    elif way == "torchtitan":
        titan_start(result=str(path))
    elif way == "vllm":
        assert load_plugin(path, size_mb=0) == 20
    else:
        {"apply": epautotune.apply, "run": run_nothing}[way](path)
    megatron()
    compared = way not in ("autotune off", "failed tune")
    assert epautotune.metrics().get("epautotune/gain") == (0 if compared else None)


@pytest.mark.parametrize("way", ["autotune off", "failed tune", "apply", "run", "vllm", "torchtitan"])
def test_without_a_winner_the_framework_keeps_its_32_sms_and_builds_the_only_buffer(ranks, tmp_path, way):
    played = play(ranks(2), tmp_path, without_a_winner, way, write(tmp_path, KEPT))
    assert played.sms() == [32] * 4
    assert [event["event"] for event in played.log.events("buffer", "destroy", rank=0)] == ["buffer"]
    assert (played.said("keeps its own settings"), played.said("took effect")) == (1, 0)


def stated():
    epautotune.apply(setup(num_sms=12))
    megatron()


def test_a_stated_sm_count_applies_and_is_not_called_a_winner(ranks, tmp_path):
    played = play(ranks(2), tmp_path, stated)
    assert played.sms() == [12] * 4
    assert (played.said("the stated settings took effect"), played.said("winners took")) == (1, 0)


def with_own_sms(result, own_sms):
    apply({**against(result, 20), **GAIN})
    if result["backend"] == "deepep-v1":
        megatron(own_sms)
    else:
        glue.V2(own_sms).step().step()
    assert [epautotune.metrics()[f"epautotune/{key}"] for key in ("num_sms", "gain")] == [32, 0.25]


@pytest.mark.parametrize(("result", "own_sms"), [(V1, 20), (V1, 48), (V2, 0), (V2, 20), (V2, 48)])
def test_a_gain_against_another_setting_is_warned_about(ranks, tmp_path, result, own_sms):
    played = play(ranks(2), tmp_path, with_own_sms, result, own_sms, release="2.1")
    assert played.sms()[:4] == [32] * 4
    assert played.said("measured against 20 SMs") == played.said("[deepep] num_sms = 48") == (own_sms == 48)


def applied_too_late():
    framework = glue.V1().step()
    framework.fixed = True
    apply({**against(V1, 20), **GAIN})
    framework.step()
    shown = epautotune.metrics()
    assert "epautotune/source" in shown and "epautotune/gain" not in shown


def test_winners_that_the_buffer_turned_away_show_no_gain(ranks, tmp_path):
    assert play(ranks(2), tmp_path, applied_too_late).sms() == [20] * 8


@pytest.mark.parametrize(
    "way",
    [lambda path: epautotune.apply(path).undo(), epautotune.apply, run_nothing, load_plugin, "torchtitan"],
    ids=["undo", "apply", "run", "vllm", "torchtitan"],
)
def test_switched_off_nothing_is_read_or_patched(tmp_path, monkeypatch, caplog, way):
    monkeypatch.setenv("EPAUTOTUNE_DISABLE", "1")
    with fresh_deep_ep():
        if way == "torchtitan":
            assert not is_asked_for(job(autotune=True, result="missing.json"))
        else:
            way(tmp_path / "missing.json")
        assert "deep_ep" not in sys.modules
    assert caplog.text.count("EPAUTOTUNE_DISABLE is set") == 1 and epautotune.metrics() == {}


def switched_off():
    with mock.patch.dict(os.environ, EPAUTOTUNE_DISABLE="1"), epautotune.apply(setup(num_sms=12, autotune=True)):
        megatron()
    dist.barrier()


def test_switched_off_even_a_stated_sm_count_stays_out(ranks, tmp_path):
    assert play(ranks(2), tmp_path, switched_off).sms() == [32] * 4
