"""Threads stand for ranks here, since a channel needs only a store."""

import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from epautotune.cluster import channel as channels
from epautotune.cluster import processes
from epautotune.cluster.channel import open_channel
from epautotune.errors import InputError, RunError


def on_threads(size, body, store=None):
    store = store or dist.HashStore()

    def run(rank):
        with open_channel(store, rank, size) as channel:
            return body(channel)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]


def test_parts_talk_apart_and_the_store_does_not_grow():
    def body(channel):
        part = channel.among([0, 2] if channel.rank % 2 == 0 else [3, 1])
        for turn in range(50):
            seen = part.all_gather([channel.rank, turn])
        return seen, channel.all_gather(channel.rank)

    store = dist.HashStore()
    for _ in range(2):
        results = on_threads(4, body, store)
        assert results[0] == results[2] == ([[0, 49], [2, 49]], [0, 1, 2, 3])
        assert results[1] == results[3] == ([[3, 49], [1, 49]], [0, 1, 2, 3])
    assert store.num_keys() < 50


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(("raised", "heard"), [(InputError, InputError), (KeyError, RunError)])
def test_an_error_reaches_every_waiting_rank(culprit, raised, heard):
    def body(channel):
        if channel.rank == culprit:
            raise raised("the cause")
        return channel.all_gather(None)

    errors = on_threads(3, body)
    assert type(errors.pop(culprit)) is raised
    assert all(
        isinstance(error, heard) and f"rank {culprit}" in str(error) and "the cause" in str(error) for error in errors
    )


def test_a_rank_that_dies_without_a_word_is_missed(monkeypatch):
    monkeypatch.setattr(channels, "SILENCE_S", 0.2)
    answered = threading.Event()

    def body(channel):
        channel.silence_s = math.inf  # until only the dead rank can be missed, however slow the others are
        channel.barrier()
        if channel.rank == 2:
            return None
        if channel.leads:
            assert answered.wait(60)
            channel.silence_s = channels.SILENCE_S
        channel.gather(None)
        answered.set()
        return channel.broadcast()

    assert ["rank 2 has been silent" in str(error) for error in on_threads(3, body)] == [True, True, False]


def test_an_idle_rank_misses_a_lead_that_dies(monkeypatch):
    monkeypatch.setattr(channels, "SILENCE_S", 0.2)
    monkeypatch.setattr(channels, "_LINGER_S", 0)
    monkeypatch.setattr(channels, "_IDLE_POLL_S", 0.1)

    def body(channel):
        channel.silence_s = math.inf  # while both live
        channel.barrier()
        channel.silence_s = channels.SILENCE_S
        return None if channel.leads else channel.among([0], idle=True).broadcast()

    assert "rank 0 has been silent" in str(on_threads(2, body)[1])


def test_an_idle_rank_hears_of_an_error():
    def body(channel):
        if channel.rank == 2:
            raise InputError("the cause")
        return channel.gather(None) if channel.leads else channel.among([0], idle=True).broadcast()

    assert [str(error) for error in on_threads(3, body)[:2]] == ["on rank 2: the cause"] * 2


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_comes_is_named(monkeypatch, absent):
    monkeypatch.setattr(channels, "ARRIVAL_S", 0.1)
    monkeypatch.setattr(channels, "_LINGER_S", 0)
    with pytest.raises(RunError, match=f"rank {absent} did not join"), open_channel(dist.HashStore(), 1 - absent, 2):
        pass


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("before", ["finished", "raised", "only the lead came", "only another came"])
def test_a_restart_meets_nothing_of_the_last_attempt(monkeypatch, before, late):
    store, own = dist.HashStore(), threading.local()
    monkeypatch.setattr(channels, "_LINGER_S", 0)
    monkeypatch.setattr(channels, "ARRIVAL_S", 0.05 if "came" in before else 60)

    def attempt(rank, value):
        own.restarts = str(rank) if value == "new" else "0"
        time.sleep(0.05 * (value == "new" and rank == late))
        with open_channel(store, rank, 2) as channel:
            values = channel.all_gather(value)
            if value == "raised":
                raise InputError("stale")
            return values

    # Each agent counts only the restarts that its own workers caused.
    real = os.environ.get
    monkeypatch.setattr(os.environ, "get", lambda key, *rest: own.restarts if "RESTART" in key else real(key, *rest))
    with ThreadPoolExecutor(2) as pool:
        came = {"only the lead came": [0], "only another came": [1]}.get(before, [0, 1])
        errors = [future.exception() for future in [pool.submit(attempt, rank, before) for rank in came]]
        assert any(errors) == (before != "finished")
        monkeypatch.setattr(channels, "ARRIVAL_S", 60)
        assert list(pool.map(attempt, [0, 1], ["new"] * 2)) == [["new", "new"]] * 2


def test_a_quick_rank_does_not_join_the_same_use_twice():
    store = dist.HashStore()

    def twice(rank):
        time.sleep(0.1 * (rank == 2))
        seen = []
        for use in range(2):
            with open_channel(store, rank, 3) as channel:
                seen += channel.gather(use)
        return seen

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(twice, range(3))) == [[0, 0, 0, 1, 1, 1], [], []]


def test_a_suspended_job_misses_nobody(monkeypatch):
    now, quiet, resumed = SimpleNamespace(s=0), threading.Event(), threading.Event()

    def sleep(seconds):
        """Pass the lead's wait: two roll calls, an hour's suspension, and two more."""
        if not quiet.is_set() or resumed.is_set():
            return time.sleep(0.001)
        now.s += seconds + 3600 * (25 < now.s < 3600)
        return resumed.set() if now.s > 3650 else None

    for module in (channels, processes):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.s, sleep=sleep))

    def body(channel):
        channel.barrier()
        if not channel.leads:
            channel._beat()
            channel._stop.set()  # its heart is slower to wake than the lead
            quiet.set()
            assert resumed.wait(60)
        return channel.all_gather(channel.rank)

    assert on_threads(2, body) == [[0, 1]] * 2


def take_orders(stores, orders, absent=()):
    """Let each rank but the `absent` ask for the orders in turn, and return what each got."""

    def rank(index):
        line = channels.Orders(stores[index], index == 0, len(stores))
        return [line.agree(order) for order in orders]

    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(rank, [index for index in range(len(stores)) if index not in absent]))


def test_all_ranks_take_each_order_and_its_keys_go():
    store, orders = dist.HashStore(), [[turn] for turn in range(30)]
    assert take_orders([store] * 3, orders) == [orders] * 3
    assert store.num_keys() <= 3


@pytest.mark.parametrize("lost", [0, 2])
def test_when_one_rank_loses_the_store_or_is_late_none_takes_the_order(monkeypatch, lost):
    monkeypatch.setattr(channels, "ORDER_S", 0.2)
    broken = mock.Mock(**{f"{name}.side_effect": dist.DistNetworkError("gone") for name in ("add", "wait")})
    store = dist.HashStore()
    assert take_orders([broken if rank == lost else store for rank in range(3)], [[1]]) == [[None]] * 3
    store = dist.HashStore()
    assert take_orders([store] * 3, [[1]], absent=[lost]) == [[None]] * 2
    assert take_orders([store] * 3, [[1]], absent={0, 1, 2} - {lost}) == [[None]]
