import logging

import pytest

import epautotune
from epautotune.config.load import load_config
from epautotune.config.schema import assumed_tokens, how_to_state, remarks

MODEL = {"dim": 256, "num_experts": 8, "top_k": 2}
FLAVOR = {"name": "qwen3", "flavor": "30B-A3B"}


@pytest.mark.parametrize(
    ("tables", "tokens", "default"),
    [
        ({"training": {"seq_len": 100}}, 800, "local_batch_size = 8"),
        ({"training": {"local_batch_size": 2}}, 1024, "seq_len = 512"),
        ({"training": {"local_batch_size": 2}, "model": FLAVOR}, 4096, "seq_len = 2048"),
        (
            {"training": {"seq_len": 100}, "parallelism": {"pipeline_parallel_degree": 2}},
            100,
            "pipeline_parallel_microbatch_size = 1",
        ),
    ],
)
def test_each_default_in_the_token_count_is_named(tables, tokens, default):
    config = load_config({"model": MODEL} | tables)
    for same in (config, load_config(config, ["deepep.fp8=true"])):
        assert assumed_tokens(same) == f"{tokens} tokens a call, from the default {default}"
        assert default.split()[0] in how_to_state(same, False)


@pytest.mark.parametrize("tables", [{"training": {"local_batch_size": 8, "seq_len": 512}}, {"deepep.num_tokens": 8}])
def test_stated_sizes_are_not_called_defaults(tables):
    config = load_config({"model": MODEL} | tables)
    assert (assumed_tokens(config), how_to_state(config, False), remarks(config)) == (None, None, [])


def test_split_experts_get_a_remark_for_their_framework():
    parallelism = {"tensor_parallel_degree": 2, "expert_tensor_parallel_degree": 2}
    assert "2 times the ranks" in remarks(load_config({"model": MODEL, "parallelism": parallelism}))[0]
    assert "torchtitan does not" in remarks(load_config({"model": FLAVOR, "parallelism": parallelism}))[0]


def test_setup_logs_its_assumptions_once(caplog):
    caplog.set_level(logging.INFO, "epautotune")
    try:
        epautotune.setup({"model": MODEL})
        epautotune.setup({"model": MODEL})
    finally:
        epautotune.shutdown()
    (line,) = [message for message in caplog.messages if "assumed" in message]
    assert line.startswith("config: assumed an expert-parallel group of 1 rank and 4096 tokens a call")
