import dataclasses
import json
import types

import pytest

from epautotune.config import schema
from epautotune.config.load import load_config
from epautotune.errors import InputError
from epautotune.frameworks.switch import load_switch, switch_on
from epautotune.frameworks.torchtitan import DeepEP, JobConfig, Search, changed_keys, is_asked_for, start, with_deepep
from tests.frameworks import glue
from tests.frameworks.scenes import play, titan_start


def test_the_dataclass_has_the_keys_and_defaults_of_the_schema():
    assert json.loads(json.dumps(dataclasses.asdict(JobConfig().deepep))) == schema.DeepEP().model_dump(mode="json")


def test_only_our_changed_keys_reach_the_config():
    fork = dataclasses.make_dataclass("Merged", [("sync_comm_stream", bool, True)], bases=(DeepEP,))
    keys = changed_keys(fork(autotune=True, search=Search(num_sms=[8, 16])))
    assert keys == {"autotune": True, "search": {"num_sms": [8, 16]}}
    config = load_config({"model": {"dim": 256, "num_experts": 4, "top_k": 2}, "deepep": keys})
    assert config.deepep.search.num_sms == (8, 16)


def job(comm=(), **keys):
    return types.SimpleNamespace(deepep=DeepEP(**keys), comm=types.SimpleNamespace(**dict(comm)))


def test_nothing_happens_unless_the_table_asks_for_it():
    assert all(map(is_asked_for, [job(autotune=True), job(result="tuned.json"), job(num_sms=0)]))
    assert not any(map(is_asked_for, [job(), job(autotune_verbose=True)]))


@pytest.mark.parametrize("comm", [{"mode": "fake_backend"}, {"backend": "fake"}, {"backend": "real_pp_fake_spmd"}])
def test_a_dry_run_is_left_alone(comm):
    assert not is_asked_for(job(comm, autotune=True))


def stated(keys):
    titan_start(**keys)
    glue.V1().step().step()


@pytest.mark.parametrize(
    ("keys", "knob", "value"), [({"num_sms": 12}, "num_sms", 12), ({"nvl_buffer_size": 512}, "nvl_buffer", 512)]
)
def test_a_stated_setting_applies_with_no_tune(ranks, tmp_path, keys, knob, value):
    played = play(ranks(2), tmp_path, stated, keys)
    assert {call[knob] for call in played.calls} == {value}
    assert len(played.log.events("buffer")) == 2


def under_run():
    import deep_ep  # noqa: F401

    switch_on(load_switch(None, ["deepep.autotune=false", "deepep.num_sms=12"]))
    stated({"num_sms": 8, "nvl_buffer_size": 512})


def test_under_run_the_table_holds_where_the_command_line_says_nothing(ranks, tmp_path):
    assert {(call["num_sms"], call["nvl_buffer"]) for call in play(ranks(2), tmp_path, under_run).calls} == {(12, 512)}


def test_a_back_end_that_torchtitan_does_not_use_is_refused():
    with pytest.raises(InputError, match='this torchtitan runs on "deepep-v1"'):
        start(job(backend="torch"), ["deepep-v1"], "outputs")


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (JobConfig(), {}, "custom_config_module"),
        (types.SimpleNamespace(model_spec=None, _owner=object), {"autotuen": True}, "autotuen"),
        (types.SimpleNamespace(model_spec=None, _owner=object), {"search": {"sms": [8]}}, "sms"),
    ],
)
def test_with_deepep_names_the_mistake(config, keys, message):
    with pytest.raises(InputError, match=message):
        with_deepep(config, **keys)
