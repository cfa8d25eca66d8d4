"""Where a step's time goes, in simulated groups whose causes are planted, and on real ranks."""

import gc
import time

import numpy as np
import pytest
import torch.distributed as dist

from epautotune.live.breakdown import break_down
from epautotune.results.format import load_result
from tests.live.loops import train
from tests.support.deep_ep_env import CallLog

STEPS, CALLS, COMPUTE_S, TRANSFER_S = 16, 16, 0.008, 0.002
STEP_S = CALLS * (COMPUTE_S + TRANSFER_S)
SIZES = [2, 4, 16]


def simulate(size, seed=0, pause=None, collects=None, skew=1, tail_s=0, noise=0.02, transfer_s=TRANSFER_S, late=1):
    """Run calls that end when the last rank has come. `pause` and `collects` give seconds by step and rank."""
    rng, now_s = np.random.default_rng(seed), np.zeros(size)
    samples, is_late = np.zeros((size, 3, STEPS * CALLS)), np.arange(size) == late
    for call in range(STEPS * CALLS):
        step, place = divmod(call, CALLS)
        if place % 2 == 0:
            samples[:, 2, call] = rows = rng.normal(4096, 60, size) * np.where(is_late, skew, 1)
        now_s += COMPUTE_S * rng.lognormal(0, noise, size) * (rows / 4096 if place % 2 else 1)
        now_s += rng.exponential(noise, size) * (rng.random(size) < 1 / 8 / CALLS / size)  # a spike in 8 steps
        if place == 3:
            samples[:, 1, call] = [collects(step, rank) for rank in range(size)] if collects else 0
            now_s += samples[:, 1, call] + [pause(step, rank) if pause else 0 for rank in range(size)]
        ends_s = now_s.max() + transfer_s * rng.lognormal(0, noise, size) + tail_s * is_late * (place % 2 == 0)
        samples[:, 0, call], now_s = ends_s - now_s, ends_s
    ranks = range(8, 8 + size)
    return break_down(samples, now_s.max(), ranks, [f"node{rank}" for rank in ranks])


def assert_shares(found, lost_s):
    assert found.wait_share == pytest.approx(lost_s / (STEP_S + lost_s), abs=0.05)
    assert found.transfer_share == pytest.approx(CALLS * TRANSFER_S / (STEP_S + lost_s), abs=0.05)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("plant", "cause", "advice"), [("pause", "host", "node"), ("collects", "gc", "gc")])
@pytest.mark.parametrize("period", [1, 4])
def test_a_rank_that_pauses_is_named_with_its_cause(size, plant, cause, advice, period):
    found = simulate(size, **{plant: lambda step, rank: 0.05 * period * (rank == 1 and step % period == 0)})
    assert (found.late_rank, found.late_host, found.cause, found.advice) == (9, "node9", cause, advice)
    assert_shares(found, 0.05)
    assert found.advice_share == pytest.approx(0.05 / (STEP_S + 0.05), abs=0.03)


@pytest.mark.parametrize("size", [4, 16])
def test_collections_on_all_ranks_in_turn_name_nobody_and_are_to_be_aligned(size):
    found = simulate(size, collects=lambda step, rank: 0.04 * (step % size == rank))
    assert (found.late_rank, found.advice) == (None, "gc")


@pytest.mark.parametrize("size", SIZES)
def test_skewed_routing_is_blamed_on_the_router(size):
    found = simulate(size, skew=1.6)
    assert (found.late_rank, found.cause, found.advice) == (9, "rows", "router")
    assert found.imbalance == pytest.approx(1.6 * size / (size + 0.6), abs=0.02)
    assert_shares(found, 0.6 * COMPUTE_S * CALLS / 2)


@pytest.mark.parametrize("size", [4, 16])
def test_a_rank_whose_transfers_end_late_is_named(size):
    found = simulate(size, tail_s=0.005)
    assert (found.late_rank, found.cause, found.advice) == (9, "link", "node")
    assert_shares(found, 0.005 * CALLS / 2)


@pytest.mark.parametrize("size", [1, *SIZES])
@pytest.mark.parametrize("noise", [0.02, 0.2])
def test_50_healthy_noisy_runs_name_nobody(size, noise):
    runs = [simulate(size, seed, noise=noise) for seed in range(50)]
    assert {(found.late_rank, found.advice) for found in runs} == {(None, "compare")}


def test_with_little_transfer_and_no_waiting_there_is_nothing_to_do():
    assert simulate(4, transfer_s=0.0002).advice is None


def collecting(step, forward):
    def slowly(phase, _):
        time.sleep(0.25 * (phase == "start"))

    if dist.get_rank() == 1:
        gc.callbacks.append(slowly)
        gc.collect(0)
        gc.callbacks.remove(slowly)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "size"), [("setup", 4), ("enable", 4), pytest.param("setup", 16, marks=pytest.mark.ranks16)]
)
def test_every_rank_of_a_pipeline_hears_of_the_rank_that_holds_it_up(ranks, tmp_path, how, size):
    options = {"each_step": collecting, "cache_dir": str(tmp_path), "save_to": str(tmp_path / "r.json")}
    search = {"num_sms": [20], "dispatch_nvl_chunk": [24], "combine_nvl_chunk": [10]}
    runs = ranks(size).run(
        train, how, "1", CallLog(tmp_path).env, None, 26, "m" * (size // 2), search=search, **options
    )
    for run in runs:
        assert (run.metrics.get("late_rank"), run.metrics.get("cause")) == (1, "gc"), run.metrics
        assert run.metrics["wait_share"] > run.metrics["transfer_share"] > 0 and run.metrics["imbalance"] >= 1
    assert sum(run.said.count("rank 1") for run in runs) == 1
    assert load_result(tmp_path / "r.json").breakdown.late_rank == 1
