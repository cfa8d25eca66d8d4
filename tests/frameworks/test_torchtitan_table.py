import dataclasses
import json
import types

import pytest

from epautotune.config import deepep
from epautotune.config.load import load_config
from epautotune.errors import InputError
from epautotune.frameworks.torchtitan import DeepEP, JobConfig, with_deepep
from epautotune.frameworks.torchtitan.start import is_asked_for, start
from epautotune.frameworks.torchtitan.table import Search, changed_keys


def test_the_dataclass_has_the_keys_and_defaults_of_the_schema():
    assert json.loads(json.dumps(dataclasses.asdict(JobConfig().deepep))) == deepep.DeepEP().model_dump(mode="json")


def test_only_our_changed_keys_reach_the_config():
    fork = dataclasses.make_dataclass("Merged", [("sync_comm_stream", bool, True)], bases=(DeepEP,))
    keys = changed_keys(fork(autotune=True, search=Search(num_sms=[8, 16])))
    assert keys == {"autotune": True, "search": {"num_sms": [8, 16]}}
    config = load_config({"model": {"dim": 256, "num_experts": 4, "top_k": 2}, "deepep": keys})
    assert config.deepep.search.num_sms == (8, 16)


def job(mode="default", **keys):
    return types.SimpleNamespace(deepep=DeepEP(**keys), comm=types.SimpleNamespace(mode=mode), parallelism=None)


def test_nothing_happens_unless_the_table_asks_for_it():
    assert all(map(is_asked_for, [job(autotune=True), job(result="tuned.json"), job(num_sms=0)]))
    assert not any(map(is_asked_for, [job(), job(autotune_verbose=True), job("fake_backend", autotune=True)]))


def test_a_back_end_that_torchtitan_does_not_use_is_refused():
    with pytest.raises(InputError, match='this torchtitan runs on "deepep-v1"'):
        start(job(backend="torch"), "deepep-v1", {}, None, tensor_shards=1, warn_unused=True)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (JobConfig(), {}, "custom_config_module"),
        (types.SimpleNamespace(model_spec=None), {"autotuen": True}, "autotuen"),
        (types.SimpleNamespace(model_spec=None), {"search": {"sms": [8]}}, "sms"),
    ],
)
def test_with_deepep_names_the_mistake(config, keys, message):
    with pytest.raises(InputError, match=message):
        with_deepep(config, **keys)
