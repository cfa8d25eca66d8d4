"""DeepEP 2.x's modes, from the config or the framework's buffer to the cache, the result and its uses."""

import dataclasses
import itertools
import json
import re
from pathlib import Path

import pytest

import epautotune
from epautotune.cli.main import main
from epautotune.config.load import load_config
from epautotune.config.schema import target_of
from epautotune.errors import InputError
from epautotune.reports.result import paste_lines, setting_facts
from epautotune.results.cache import cache_key
from epautotune.results.fit import check_given
from epautotune.results.format import Environment, Result
from epautotune.search.problem import build_space
from epautotune.space.target import Gpu
from epautotune.state import STATE
from epautotune.transports.deepep_v2.spec import HYBRID, MODES, OVERLAP, REDUCTION, TRANSPORT, buffer_bytes
from tests.double.deep_ep._rules import Fabric, Traffic
from tests.double.fresh import own_double_only
from tests.frameworks import glue, scenes
from tests.frameworks.scenes import play
from tests.frameworks.winners import V2, changed, tuned_for, write
from tests.released.job import FILES
from tests.space.targets import B200, config, target
from tests.support.command import epautotune as command

VLLM, SGLANG = {OVERLAP: False, REDUCTION: False}, {OVERLAP: False, HYBRID: False}
RELEASED = tuned_for(V2, 2, mode="inference") | {"environment": {}}


def job(gpu=B200, ranks=2, nodes=1, **deepep):
    stated = load_config({"model": {"dim": 256, "num_experts": 2 * ranks, "top_k": 2}, "deepep": deepep})
    return target_of(stated, TRANSPORT, "2.1", gpu, ranks, nodes), stated


def key_of(**deepep):
    machine, stated = job(**deepep)
    return cache_key(machine, Environment(), stated, {}, "round-robin")


def test_each_set_of_modes_has_a_key_and_only_deepeps_defaults_have_the_released_one():
    (entry,) = FILES.glob("cache-v2/entries/*")
    assert not MODES.keys() & json.loads(entry.read_text())["key"].keys()
    for mode in ("training", "inference"):
        sets = [dict(zip(MODES, values, strict=True)) for values in itertools.product((True, False), repeat=4)]
        keys = [key_of(mode=mode, **modes) for modes in sets]
        assert len(set(map(str, keys))) == 16
        assert [modes for modes, key in zip(sets, keys, strict=True) if not MODES.keys() & key.keys()] == [MODES]
    assert key_of() == key_of(**MODES)
    assert key_of(mode="inference") == key_of(mode="inference", **MODES | VLLM)


def test_bytes_follow_the_modes():
    groups = [(2, 1), (8, 1), (4, 4), (16, 2), (256, 32)]
    for (ranks, nodes), top_k, hybrid, reduces in itertools.product(groups, (1, 6, 32), (True, False), (True, False)):
        machine = target(ranks, "2.1", "deepep-v2", nodes=nodes, top_k=top_k)
        machine = dataclasses.replace(machine, options={HYBRID: hybrid, REDUCTION: reduces})
        fabric = Fabric(ranks, ranks // nodes, hybrid, reduces)
        assert buffer_bytes(machine) == fabric.size_hint(Traffic("dispatch", False, 7168, top_k=top_k), 4096)


def test_direct_mode_has_its_own_rules_and_queue_pairs():
    hybrid = target(16, "2.1", "deepep-v2", Gpu("B300", 200), num_experts=2048)
    direct = dataclasses.replace(hybrid, options={HYBRID: False})
    assert list(TRANSPORT.shape_problems(hybrid)) and not list(TRANSPORT.shape_problems(direct))
    assert build_space(direct, config()).axes["dispatch"]["num_qps"] == (0, 17)
    space = build_space(direct, config(num_sms=[176], num_qps=[33]))
    assert (space.size.num_qps, space.candidates["combine"][-1].num_sms) == (33, 176)


def test_a_servers_default_may_be_picked_on_a_small_gpu():
    space = build_space(*job(Gpu("H20", 78), mode="inference"))
    assert space.default.num_sms == space.max_sms == 64


def test_plan_shows_the_servers_modes_and_default(tmp_path, capsys):
    path = tmp_path / "job.toml"
    path.write_text('[model]\ndim=256\nnum_experts=8\ntop_k=2\n[deepep]\nbackend="deepep-v2"\nmode="inference"')
    assert main(["plan", str(path)]) == 0
    out = capsys.readouterr().out
    assert f"{OVERLAP} = false, {REDUCTION} = false\n" in out and re.search(r"Default .*\b64\b", out)


def start_in(keys, modes, num_sms):
    result, buffer = scenes.setup(backend="deepep-v2", **keys), STATE.backend.buffer
    assert {name: getattr(buffer, name) for name in MODES} == result.options == MODES | modes
    assert result.pair.num_sms == (num_sms or buffer.get_theoretical_num_sms(4, 2))
    assert STATE.backend.target.num_nodes == 2


@own_double_only
@pytest.mark.parametrize(
    ("keys", "modes", "formula", "num_sms"),
    [
        ({"mode": "inference"}, VLLM, "", 64),
        ({"mode": "inference"}, VLLM, "fail", 64),
        ({HYBRID: False, "deterministic": True}, {HYBRID: False, "deterministic": True}, "", None),
    ],
)
def test_setup_builds_in_the_modes_and_takes_their_default(ranks, tmp_path, keys, modes, formula, num_sms):
    play(ranks(2), tmp_path, start_in, keys, modes, num_sms, release="2.5", ranks_per_host=1, formula=formula)


def under_apply(result, modes):
    scenes.apply(result)
    glue.V2(6, **modes).step().step()


@pytest.mark.parametrize(
    ("result", "modes", "remedy"),
    [
        (V2 | {"options": MODES | VLLM}, VLLM, ""),
        (V2 | {"options": MODES | VLLM}, SGLANG, f"{HYBRID} = false, {REDUCTION} = true."),
        (V2 | {"options": MODES}, {"deterministic": True}, "deterministic = true."),
        (V2 | {"options": {OVERLAP: False}}, SGLANG, ""),
        (tuned_for(V2, 2), SGLANG, ""),
        (V2 | {"options": MODES, "source": "default", "baseline_source": "config"}, SGLANG, ""),
        (RELEASED, {OVERLAP: False}, f"{OVERLAP} = false."),
        (RELEASED, {"deterministic": True}, ""),
    ],
)
def test_a_result_for_other_modes_is_not_forced_on_a_buffer(ranks, tmp_path, result, modes, remedy):
    played = play(ranks(2), tmp_path, under_apply, result, modes, release="2.1", ranks_per_host=1)
    assert played.sms() == [6 if remedy else 32] * 8
    assert played.said("keeps its own settings") == played.said(f"Tune again with [deepep] {remedy}") == bool(remedy)
    if remedy and HYBRID in modes:  # nor does the buffer get the winners' queue pairs
        assert {event["num_qps"] for event in played.log.events("buffer")} == {17}


def test_a_given_result_for_other_modes_is_refused_unless_neither_side_names_any():
    def warnings(result, **deepep):
        machine, stated = job(mode="inference", num_tokens=8, **deepep)
        return check_given(Result(**result), machine, stated.deepep)

    assert warnings(V2) == warnings(RELEASED, **MODES) == []
    assert f"with {OVERLAP} = true" in warnings(RELEASED)[0]
    for result, deepep in ((V2 | {"options": MODES}, {}), (RELEASED, {OVERLAP: False})):
        with pytest.raises(InputError, match=f"Tune again with .deepep. {OVERLAP} = false"):
            warnings(result, **deepep)


def after_setup(path, modes):
    epautotune.apply(scenes.setup(backend="deepep-v2", result=path, **MODES | SGLANG))
    glue.V2(6, **modes).step()


@pytest.mark.parametrize(("modes", "num_sms"), [(SGLANG, 32), (VLLM, 6)])
def test_only_a_buffer_in_the_same_modes_gets_the_winners(ranks, tmp_path, modes, num_sms):
    path = str(write(tmp_path, V2 | {"options": MODES | SGLANG}))
    played = play(ranks(2), tmp_path, after_setup, path, modes, release="2.5", ranks_per_host=1)
    assert played.sms() == [num_sms] * 4


def switched_on(cache):
    search = {"num_sms": [8], "objective": "transfer", "budget_s": 0.01}
    epautotune.enable({"deepep": {"cache_dir": cache, OVERLAP: True, "search": search}})
    glue.V2(deterministic=True, **SGLANG).step()


def test_the_switch_learns_the_modes_and_offers_them_for_a_tune(ranks, tmp_path):
    played = play(ranks(2), tmp_path, switched_on, str(tmp_path), release="2.1")
    offered = Path(re.search(r"`epautotune tune (\S+)`", "\n".join(played.lines))[1])
    assert load_config(offered).deepep.model_dump(include=set(MODES)) == MODES | SGLANG | {"deterministic": True}
    assert min(played.sms()) >= 64


def test_reports_and_exports_name_the_modes_that_are_not_deepeps_defaults():
    result, pasted = Result(**RELEASED, options=MODES | SGLANG), {}
    assert setting_facts(result)["Options"] == f"{OVERLAP} = false, {HYBRID} = false"
    exec(result.exported("python"), pasted)
    assert (pasted["buffer_arguments"], pasted["num_allocated_qps"]) == (SGLANG, 33)
    lines = paste_lines(result, "tuned.json")
    assert f"{REDUCTION} = false" in lines["For vLLM"] and "#" not in lines["For SGLang"]
    usual = Result(**RELEASED, options=MODES)
    assert "Options" not in setting_facts(usual) and "buffer_arguments" not in usual.exported("python")


def test_sglangs_export_says_what_its_variable_leaves_out(tmp_path):
    said = command("export", write(tmp_path, V2 | {"options": MODES | VLLM}), "--to", "sglang", code=2).stderr
    assert "num_qps (33 for dispatch and 7 for combine)" in said and f"{HYBRID} = false" in said
    with pytest.raises(InputError, match=r"NUM_SMS=32 in SGLang's environment instead.$"):
        Result(**changed(V2, num_qps=0)).exported("sglang")
