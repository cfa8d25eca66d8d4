"""Threads stand for ranks here, since a channel needs only a store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from epautotune.cluster import channel as channels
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
    monkeypatch.setattr(channels, "_BEAT_S", 0.02)
    monkeypatch.setattr(channels, "SILENCE_S", 0.5)

    def body(channel):
        channel.all_gather(None)
        return None if channel.rank == 2 else channel.all_gather(None)

    assert ["rank 2 has been silent" in str(error) for error in on_threads(3, body)] == [True, True, False]
