"""Whatever command proves the cached winners wrong or slower takes them out of the cache."""

import json

import pytest
import torch.distributed as dist

from epautotune import hook
from epautotune.cli.main import parse
from epautotune.cli.train import _train
from epautotune.cluster.channel import open_channel
from epautotune.config.load import load_config
from epautotune.results.format import load_result
from epautotune.state import STATE
from epautotune.training.inputs import Text
from epautotune.training.verify import verify
from epautotune.tuning.group import form_group
from epautotune.tuning.session import Session
from tests.bench.test_bench import run_bench, run_round_trip, this_job
from tests.double.fresh import fresh_deep_ep
from tests.support.command import epautotune
from tests.support.deep_ep_env import CallLog, double_env
from tests.tuning import planted

QUEUES = {"num_sms": 32, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}
WINNERS = {"dispatch": QUEUES | {"nvl_chunk": 16}, "combine": QUEUES | {"nvl_chunk": 8}}
BAD_COMBINE = {"event": "combine", "num_sms": 32, "nvl_chunk": 8, "rank": 1}
BANNED = [("combine", 32, 8)]


def store_entry(path, winners):
    config = load_config(path)
    with fresh_deep_ep("1", {}), open_channel() as channel:
        group = form_group(channel, config, dist.group.WORLD, this_job().device)
        if channel.leads:
            cache = Session(group, config).cache
            cache.store(load_result(winners).model_copy(update={"key": cache.key}))


def run_verify(path, env):
    config = load_config(path)
    with fresh_deep_ep("1", env):
        hook.start(config, compares=True)
        try:
            return list(verify(config, Text(config).batch(1, dist.get_rank(), 2), 1))[-1].switch
        finally:
            hook.shutdown()


def run_train(path, env):
    with fresh_deep_ep("1", env):
        try:
            _train(parse(["train", path]), load_config(path), this_job())
            return json.loads(STATE.result.to_json())
        finally:
            hook.shutdown()


class Cached:
    """A job on 2 ranks whose cache holds `WINNERS`."""

    def __init__(self, ranks, folder):
        self.ranks, self.folder, self.winners = ranks, folder, folder / "winners.json"
        self.config = str(planted.config_file(folder, cache_dir=str(folder / "cache"), isolate=False))
        self.winners.write_text(json.dumps({"format": 1, "backend": "deepep-v1", **WINNERS}))
        ranks.run(store_entry, self.config, str(self.winners))
        assert self.state() == (1, [])

    def bench(self, *options, env=None, **scenario):
        argv = [self.config, "-o", self.folder / "bench.json", "--no-layer", "--tokens", 32, "--rounds", 1, *options]
        return self.ranks.run(run_bench, list(map(str, argv)), "1", CallLog(self.folder, **scenario).env | (env or {}))

    def state(self):
        """The number of entries, and the banned settings."""
        bans = [json.loads(path.read_text()) for path in self.folder.glob("cache/fatal/*/*.json")]
        entries = list(self.folder.glob("cache/entries/*.json"))
        return len(entries), sorted((ban["op"], ban["num_sms"], ban["nvl_chunk"]) for ban in bans)


@pytest.fixture
def job(ranks, tmp_path):
    return Cached(ranks(2), tmp_path)


def corrupt(when, **more):
    return [{"when": when, "kind": "corrupt", **more}]


@pytest.mark.slow
def test_train_does_not_use_what_bench_warned_of(job, tmp_path):
    faults = corrupt(BAD_COMBINE | {"tokens": 64})  # a size that neither a tune nor the start's check tries
    assert all("Do not use these settings" in error for error in job.bench("--tokens", 64, faults=faults))
    assert job.state() == (0, BANNED)
    (tmp_path / "train").mkdir()
    log = planted.slow_elsewhere(tmp_path / "train", ms=5, faults=faults)
    assert job.ranks.run(run_train, job.config, log.env)[0]["source"] == "tuned"
    assert log.events("combine") and not log.events("combine", num_sms=32, nvl_chunk=8)


def test_given_winners_are_withdrawn_and_one_wrong_round_bans_nothing(job, tmp_path):
    job.bench("--result", job.winners, faults=corrupt(BAD_COMBINE, once=str(tmp_path / "once")))
    assert job.state() == (0, [])


def test_a_wrong_baseline_spares_the_winners_a_ban(job):
    job.bench("--result", job.winners, faults=corrupt({"event": "combine"}))
    assert job.state() == (0, [])


@pytest.mark.parametrize("kind", ["corrupt", "raise"])
def test_a_fault_of_the_baseline_alone_withdraws_nothing(job, kind):
    errors = job.bench(faults=[{"when": {"event": "combine", "num_sms": 20}, "kind": kind}])
    assert all(isinstance(error, str) for error in errors)
    assert job.state() == (1, [])


def test_other_winners_leave_the_entry(job):
    job.winners.write_text(job.winners.read_text().replace('"nvl_chunk": 16', '"nvl_chunk": 8'))
    job.bench("--result", job.winners, faults=corrupt({"event": "dispatch", "num_sms": 32, "nvl_chunk": 8}))
    assert job.state() == (1, [("dispatch", 32, 8)])


@pytest.mark.parametrize(("kind", "entries"), [("raise", 0), ("oom", 1)])
def test_an_error_in_the_winners_calls(job, kind, entries):
    errors = job.bench("--tokens", 8, faults=[{"when": {"event": "combine", "num_sms": 32, "tokens": 8}, "kind": kind}])
    assert all("the benchmark failed" in error for error in errors)
    assert job.state() == (entries, [])


@pytest.mark.slow
def test_the_lead_withdraws_before_a_trapped_rank_ends_the_job(job, tmp_path):
    log = CallLog(tmp_path, faults=[{"when": BAD_COMBINE | {"tokens": 2}, "kind": "trap"}])
    done = epautotune("bench", job.config, cwd=tmp_path, env=double_env() | log.env, code=1)
    assert done.stderr.count("withdrew the cache entry") == 1
    assert job.state() == (0, [])


def test_a_slower_winner_is_withdrawn(job):
    assert job.bench("--rounds", 6, delays=[{"when": BAD_COMBINE | {"with_topk": True}, "ms": 400}]) == [0, 0]
    assert job.state() == (0, [])


def test_verify_bans_the_op_at_fault(job, tmp_path):
    log = CallLog(tmp_path, faults=corrupt(BAD_COMBINE, after=2))  # the start's check passes
    assert job.ranks.run(run_verify, job.config, log.env) == ["tuned against baseline"] * 2
    assert job.state() == (0, BANNED)


@pytest.mark.parametrize(("when", "state"), [(BAD_COMBINE, (0, BANNED)), ({"event": "combine"}, (1, []))])
def test_doctor_withdraws_only_if_the_baseline_passes(job, tmp_path, when, state):
    ((level, _),), _ = job.ranks.run(run_round_trip, job.config, CallLog(tmp_path, faults=corrupt(when)).env)
    assert (level, job.state()) == ("error", state)


@pytest.mark.slow
def test_doctor_tries_the_baseline_on_new_children_after_a_trap(job, tmp_path):
    planted.config_file(tmp_path, cache_dir=str(tmp_path / "cache"))
    log = CallLog(tmp_path, faults=[{"when": BAD_COMBINE, "kind": "trap"}])
    ((level, _),), _ = job.ranks.run(run_round_trip, job.config, log.env)
    assert (level, job.state()) == ("error", (0, []))


def test_the_switch_is_named_and_obeyed(job, tmp_path):
    disabled, log = {"EPAUTOTUNE_DISABLE": "1"}, CallLog(tmp_path)
    assert all("EPAUTOTUNE_DISABLE is set" in error for error in job.bench(env=disabled))
    ((level, text), *_), _ = job.ranks.run(run_round_trip, job.config, log.env | disabled)
    assert level == "ok" and "EPAUTOTUNE_DISABLE" in text
    assert {call["num_sms"] for call in log.events("dispatch", "combine")} == {20}


@pytest.mark.parametrize("given", [False, True])
def test_wrong_output_from_a_finalist_withdraws_the_entry(job, tmp_path, given):
    few = {op: knobs | {"num_sms": 12} for op, knobs in WINNERS.items()}
    baseline = {op: knobs | {"num_sms": 20} for op, knobs in WINNERS.items()}
    (entry,) = tmp_path.glob("cache/entries/*.json")
    stored = json.loads(entry.read_text()) | {"source": "tuned", "finalists": [baseline, few, WINNERS]}
    entry.write_text(json.dumps(stored))
    job.winners.write_text(json.dumps({"format": 1, "backend": "deepep-v1", **few}))
    errors = job.bench(*["--result", job.winners] * given, faults=corrupt(BAD_COMBINE | {"num_sms": 12}))
    assert all("Do not use these settings" in error for error in errors)
    assert job.state() == (0, [("combine", 12, 8)])
