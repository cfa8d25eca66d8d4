import os
import sys

import pytest

import epautotune
from epautotune.errors import InputError
from epautotune.frameworks.switch import load_switch
from tests.double.fresh import fresh_deep_ep
from tests.frameworks.winners import V2, write

TITAN = """
[job]
dump_folder = "out"
[model]
name = "deepseek_v3"
flavor = "{}"
[parallelism]
expert_parallel_degree = 8
"""


@pytest.mark.parametrize("text", ["[deepep]", TITAN.format("16B"), TITAN.format("mine"), '[model]\nhf_config = "x"'])
def test_a_config_needs_no_shape(tmp_path, text):
    (tmp_path / "job.toml").write_text(text)
    deepep = load_switch(tmp_path / "job.toml", ["deepep.search.max_sms=32"]).deepep
    assert (deepep.autotune, deepep.search.max_sms) == (True, 32)


def test_enable_twice_after_the_import_and_after_shutdown():
    with fresh_deep_ep():
        import deep_ep

        plain, before = deep_ep.Buffer.dispatch, (dict(os.environ), list(sys.meta_path))
        for config in ({"deepep": {"cache": False}}, None):
            epautotune.enable(config)
            patched = deep_ep.Buffer.dispatch
            epautotune.enable(config)
            epautotune.enable()
            with pytest.raises(InputError, match="switched on already"):
                epautotune.enable({"deepep": {"num_sms": 8}})
            assert deep_ep.Buffer.dispatch is patched is not plain
            epautotune.shutdown()
            assert deep_ep.Buffer.dispatch is plain and (dict(os.environ), sys.meta_path) == before


def test_shutdown_before_the_import_switches_off():
    with fresh_deep_ep():
        epautotune.enable()
        epautotune.shutdown()
        import deep_ep

        assert not hasattr(deep_ep.Buffer.dispatch, "__wrapped__")


def test_a_refused_result_leaves_no_switch_behind(tmp_path):
    with fresh_deep_ep():
        import deep_ep  # noqa: F401

        before = dict(os.environ), list(sys.meta_path)
        with pytest.raises(InputError, match="lacks"):
            epautotune.enable({"deepep": {"result": write(tmp_path, V2)}})
        assert (dict(os.environ), sys.meta_path) == before


def test_a_node_without_the_baseline_file_is_refused_before_it_sizes_a_buffer(tmp_path):
    with pytest.raises(InputError, match="baseline, which every node must have"):
        epautotune.enable({"deepep": {"baseline": str(tmp_path / "absent.json")}})
    assert not os.environ.get("EPAUTOTUNE_SWITCH")
