"""When a job's kernels compile, in a pipeline of two stages on the double."""

import shutil
import time

import pytest
import torch

import epautotune
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.support.deep_ep_env import CallLog
from tests.support.pipeline import keys, plant_finalists, train

pytestmark = [own_double_only, pytest.mark.slow]
OWN_KERNELS = 5
_TUNED = {}  # cache folders, by release


@pytest.fixture
def restart(ranks, tmp_path, tmp_path_factory):
    def start(release, faults=(), kernel_s=0, **options):
        """Return the log, and for each step what rank 0 compiled within it and at its end."""
        if release not in _TUNED:
            ranks(2).run(train, release, {}, keys(made := tmp_path_factory.mktemp("cache")), 1)
            _TUNED[release] = made
        plant_finalists(release, shutil.copytree(_TUNED[release], tmp_path / "cache"), (16, 32), kernel_s)
        log = CallLog(tmp_path, faults=faults)
        pid, steps = ranks(4).run(train, release, log.env, keys(tmp_path / "cache"), 12, **options)[0]
        times = [event["time"] for event in log.events("compile", pid=pid)]
        within = [sum(step.began < time < step.stepped for time in times) for step in steps]
        return log, within, [sum(step.stepped < time < step.ended for time in times) for step in steps]

    return start


@pytest.mark.parametrize(("release", "each"), [("hybrid", 4), ("2.1", 3)])
def test_a_restart_compiles_as_the_job_alone_in_step_1_and_later_only_between_steps(restart, release, each):
    log, within, at_end = restart(release)
    assert within == [OWN_KERNELS] + [0] * 11
    assert at_end[0] == 0 and max(at_end) == each
    assert all(len({call["pid"] for call in log.events("dispatch", num_sms=n)}) == 4 for n in (16, 24, 32))
    assert not log.events("violation") and len(log.events("realloc")) <= 4


@pytest.mark.parametrize(("timeout_s", "most"), [(100, 4), (40, 2), (20, 0)])
def test_a_steps_compiles_stay_within_half_of_a_lowered_timeout(restart, timeout_s, most):
    _, within, at_end = restart("hybrid", kernel_s=7, later_timeout_s=timeout_s)
    assert (sum(within), max(at_end)) == (OWN_KERNELS, most)


def our_layer(release, env, cache):
    model = {"dim": 256, "num_experts": 4, "top_k": 2, "moe_inter_dim": 16}
    deepep = {"autotune": True, "backend": {"hybrid": "hybrid-ep"}.get(release, "deepep"), "num_tokens": 8}
    with fresh_deep_ep(release, env):
        epautotune.setup({"model": model, "deepep": keys(cache) | deepep | {"isolate": False, "num_sms": 24}})
        layer, spans = epautotune.MoE(), []
        for _ in range(8):
            began = time.time()
            layer(torch.randn(8, 256, requires_grad=True)).sum().backward()
            spans.append((began, time.time()))
            epautotune.step()
        epautotune.shutdown()
    return spans


@pytest.mark.parametrize("release", ["hybrid", "2.1"])
def test_our_layers_finalists_compile_where_the_job_marks_a_step(ranks, tmp_path, release):
    ranks(2).run(our_layer, release, {}, tmp_path)
    plant_finalists(release, tmp_path, [32], 0)
    spans = ranks(2).run(our_layer, release, (log := CallLog(tmp_path)).env, tmp_path)[0][1:]

    def in_later_steps(event):
        return [one for one in log.events(event, rank=0) if any(start < one["time"] < end for start, end in spans)]

    assert {call["num_sms"] for call in in_later_steps("dispatch")} == {24, 32}
    assert not in_later_steps("compile") and not log.events("violation")


def test_a_finalist_that_is_wrong_on_one_rank_never_gets_the_jobs_rows(restart, tmp_path):
    fault = {"when": {"event": "combine", "num_sms": [16, 32], "rank": 1}, "kind": "corrupt"}
    log, _, at_end = restart("hybrid", faults=[fault])
    assert sum(map(bool, at_end)) == 1 and not list((tmp_path / "cache").glob("entries/*.json"))
    assert len([call for call in log.events("combine", rank=0) if call["num_sms"] != 24]) == 2 * 2  # of the checks


def deterministic(*args):
    torch.use_deterministic_algorithms(True)
    try:
        return train(*args)
    finally:
        torch.use_deterministic_algorithms(False)


def test_hybrid_ep_takes_turns_in_torchs_deterministic_mode(ranks, tmp_path):
    ranks(2).run(deterministic, "hybrid", {}, keys(tmp_path), 6)
    plant_finalists("hybrid", tmp_path, [32], 0)
    ranks(2).run(deterministic, "hybrid", (log := CallLog(tmp_path)).env, keys(tmp_path), 8)
    assert log.events("dispatch", num_sms=32) and not log.events("violation")
