"""What a tune forecasts, and what it records of the environment."""

import json
import logging
import re

import pytest
import torch

from epautotune import hook
from epautotune.cli.main import main
from epautotune.cluster.hardware import transport_variables
from tests.bench.configs import write_config
from tests.double.fresh import fresh_deep_ep
from tests.released.job import FILES
from tests.tuning.simulated import Workers, tune
from tests.tuning.test_compiles import TOKENS, Hybrid, apart

KEPT = {
    "NCCL_IB_HCA": "^mlx5_1:1,mlx5_2",
    "NCCL_NET": "AWS Libfabric",
    "NVSHMEM_HCA_PE_MAPPING": "mlx5_0:1:2,mlx5_1:1:2",
    "EP_DISABLE_GIN": "1",
    "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": "128",
}
LEFT_OUT = ["NCCL_COMM_ID", "NCCL_DEBUG_FILE", "NCCL_NET_TOKEN", "NVSHMEM_DIR", "EP_JIT_CACHE_DIR", "HF_TOKEN"]


@pytest.mark.parametrize("value", ["/home/me/plugin.so", "192.0.2.1", "2001:db8::1", "2001:db8:0:0:0:0:0:1", "x" * 999])
def test_only_listed_variables_with_plain_values_are_recorded(monkeypatch, value):
    monkeypatch.setattr("os.environ", KEPT | dict.fromkeys(LEFT_OUT, "1") | {"NCCL_NET_PLUGIN": value})
    assert transport_variables() == KEPT | {"NCCL_NET_PLUGIN": "(set)"}


def start_with(path, values):
    with fresh_deep_ep("1", {"NCCL_IB_TC": values[torch.distributed.get_rank()]}):
        try:
            result = hook.setup(path)
            return result.source, result.environment.variables["NCCL_IB_TC"]
        finally:
            hook.shutdown()


def test_ranks_may_differ_and_a_cache_hit_has_this_starts_variables(ranks, tmp_path):
    path = write_config(tmp_path, "torch")
    path.write_text(path.read_text().replace("[deepep]", f'[deepep]\nautotune = true\ncache_dir = "{tmp_path}"'))
    assert ranks(2).run(start_with, str(path), ["96", "41"]) == [("tuned", "96")] * 2
    assert ranks(2).run(start_with, str(path), ["8", "8"]) == [("cache", "8")] * 2


def test_an_earlier_release_recorded_none(capsys):
    assert main(["report", str(FILES / "result-v1.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["variables"] is None


@pytest.mark.parametrize("workers", [Workers, lambda: Hybrid(apart, kernel_s=7)])
def test_the_forecast_is_near_the_simulated_time(caplog, workers):
    with caplog.at_level(logging.INFO, "epautotune"):
        spent = tune(workers(), {"budget_s": 9999}, cache=False, **TOKENS).tuning.seconds
    (forecast_s,) = map(int, re.findall(r"roughly (\d+) s", caplog.text))
    assert 0.5 < forecast_s / (sum(spent.values()) - spent["start"]) < 2.5
