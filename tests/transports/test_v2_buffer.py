"""The bytes and queue pairs of DeepEP 2.x's buffer, from the formula to a running job."""

import dataclasses
import itertools
import json
from unittest import mock

import pytest
import torch.distributed as dist

import epautotune
from epautotune import hook
from epautotune.measure.probe import working_bytes
from epautotune.results.format import Result
from epautotune.space.settings import Setting
from epautotune.state import STATE
from epautotune.transports.deepep_v2.spec import allocated_qps, buffer_bytes
from epautotune.workers import worker
from tests.double.deep_ep._rules import Fabric, Traffic
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.space.targets import target
from tests.support.deep_ep_env import CallLog
from tests.test_hook import same_everywhere, start_and_step, step
from tests.tuning import planted

MIB = 2**20


def v2_bytes(machine, capacity):
    return buffer_bytes(dataclasses.replace(machine, token_capacity=capacity))


@pytest.mark.parametrize(
    ("release", "ranks", "top_k", "capacity", "mib"),
    [
        ("2.1", 16, 8, 16384, 4536),  # combine: 330,240 slots of 14,400 bytes
        ("2.1", 8, 6, 16384, 1804),  # dispatch: 131,072 slots of 14,432 bytes
        ("2.5", 8, 6, 16384, 1808),  # which 2.5 pads to 14,464
    ],
)
def test_bytes_match_figures_worked_by_hand_from_deepeps_source(release, ranks, top_k, capacity, mib):
    assert v2_bytes(target(ranks, release, "deepep-v2", top_k=top_k), capacity) == mib * MIB


@pytest.mark.parametrize(("release", "alignment"), [("2.1", 32), ("2.5", 64)])
def test_bytes_match_the_double(release, alignment):
    groups = [(2, 1), (8, 1), (72, 1), (4, 4), (16, 2), (256, 32)]
    for (ranks, nodes), hidden, top_k, capacity in itertools.product(groups, (256, 7168), (1, 6, 32), (1, 4097)):
        machine = target(ranks, release, "deepep-v2", nodes=nodes, hidden=hidden, top_k=top_k, num_tokens=1)
        fabric = Fabric(ranks, ranks // nodes, slot_alignment=alignment)
        assert v2_bytes(machine, capacity) == fabric.size_hint(
            Traffic("dispatch", False, hidden, top_k=top_k), capacity
        )


@pytest.mark.parametrize(
    ("needed", "asked", "hybrid", "allocated"),
    [(65, 0, True, 0), (66, 0, True, 129), (200, 0, True, 200), (9, 4, True, 9), (9, 33, True, 33), (18, 0, False, 18)],
)
def test_the_allocation_is_raised_only_where_a_nic_might_give_too_few(needed, asked, hybrid, allocated):
    settings = [Setting.of("dispatch", 8, num_qps=0), Setting.of("combine", 8, num_qps=needed)]
    assert allocated_qps(settings, asked, hybrid) == allocated


def result_with(num_qps):
    knobs = {"num_sms": 16, "num_qps": num_qps}
    return {"format": 1, "backend": "deepep-v2", "dispatch": knobs, "combine": knobs}


def test_the_export_names_the_allocation_where_it_matters():
    assert "num_allocated_qps = 129" in Result(**result_with(100)).exported("python")
    assert "num_allocated_qps" not in Result(**result_with(65)).exported("python")


def step_with_result_then_default(config, env, release):
    with fresh_deep_ep(release, env, fast_atomics=1, ranks_per_host=1):
        hook.start(config, compares=True)
        step()
        backend, _ = STATE.active()
        with STATE.using(backend, backend.target.default()):
            step()
        epautotune.shutdown()


@own_double_only
@pytest.mark.parametrize(("release", "num_qps", "allocated"), [("2.1", 129, 129), ("2.5", 200, 200), ("2.5", 17, 65)])
def test_a_given_result_gets_its_queue_pairs_and_the_default_keeps_its_own(
    ranks, tmp_path, release, num_qps, allocated
):
    path, log = tmp_path / "result.json", CallLog(tmp_path)
    path.write_text(json.dumps(result_with(num_qps)))
    config = planted.config(search={}, backend="deepep-v2", result=str(path))
    ranks(2).run(step_with_result_then_default, config, log.env, release)
    assert [event["num_qps"] for event in log.events("buffer")] == [allocated] * 2
    assert [event["num_qps"] for event in log.events("dispatch", "combine", rank=0)] == [num_qps] * 4 + [65] * 4


@own_double_only
def test_a_tune_and_its_cache_hit_get_more_queue_pairs_than_the_nic_gives(ranks, tmp_path):
    log = CallLog(tmp_path, [{"when": {"event": ["dispatch", "combine"], "num_qps": {"max": 65}}, "ms": 15}])
    search = {"num_sms": [8], "num_qps": [100], "max_buffer_mb": 1}
    config = planted.config(search=search, backend="deepep-v2", isolate=False, cache_dir=str(tmp_path / "cache"))
    for source in ("tuned", "cache"):
        result = same_everywhere(ranks(2).run(start_and_step, config, log.env, "2.5", fast_atomics=1, ranks_per_host=1))
        assert (result["source"], result["dispatch"]["num_qps"], result["num_qps_per_rank"]) == (source, 100, 129)
    built = [(event["num_bytes"], event["num_qps"]) for event in log.events("buffer", rank=0)]
    assert built == [(result["buffer_bytes"], 129)] * 2
    assert result["default"]["buffer_bytes"] == result["buffer_bytes"]


def start_with_free_bytes(config, env, free):
    with mock.patch.object(worker, "free_bytes", return_value=free[dist.get_rank()]):
        return start_and_step(config, env, "2.1", ranks_per_host=1)


@own_double_only
def test_a_buffer_that_does_not_fit_the_fullest_gpu_is_never_built(ranks, tmp_path):
    log = CallLog(tmp_path)
    config = planted.config(search={}, backend="deepep-v2", isolate=False, cache=False, on_failure="raise")
    config["deepep"]["num_tokens"], config["training"] = 32, {"local_batch_size": 4, "seq_len": 4096}
    machine = target(2, "2.1", "deepep-v2", nodes=2, hidden=256, top_k=2, num_tokens=32, num_experts=8)
    needed = v2_bytes(machine, 16384)
    just_short = needed - 1 + working_bytes(machine.workload) + 64 * MIB
    for error in ranks(2).run(start_with_free_bytes, config, log.env, [2**40, just_short]):
        assert f"needs {needed:,} bytes, and {needed - 1:,} are free" in error
    assert not log.events("buffer")
