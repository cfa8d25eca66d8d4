"""Checking that the ranks of a buffer hold the same winners, through the job's store and with no tensor op."""

from typing import Any, NamedTuple

import torch.distributed as dist

from epautotune.cluster import channel
from epautotune.errors import RunError
from epautotune.results.cache import digest_of
from epautotune.space.settings import Pair

# A rank with no patch has gone on into DeepEP, which gives up after 100 s. A late rank can double this wait.
ARRIVAL_S = 30


class Agreement(NamedTuple):
    largest: dict[str, int]  # of each number that the ranks brought
    problem: str = ""  # every rank that took part has one, or none has


def compare_winners(group: Any, pair: Pair, numbers: dict[str, int]) -> Agreement:
    # An MPI communicator, or a group made apart from the default one, has no store that we can reach.
    members = list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))
    if len(members) < 2:
        return Agreement(numbers)
    store = dist.PrefixStore("winners", channel.job_store())
    try:
        with channel.open_channel(store, dist.get_rank(), members=members, arrival_s=ARRIVAL_S) as ranks:
            digests, offers = zip(*ranks.all_gather([digest_of(pair), numbers]), strict=True)
    except RunError as error:
        return Agreement(numbers, f"not all ranks showed their winners ({str(error).partition('. ')[0]})")
    largest = {name: max(offer.get(name, 0) for offer in offers) for offer in offers for name in offer}
    others = [rank for rank, digest in zip(members, digests, strict=True) if digest != digests[0]]
    return Agreement(largest, f"ranks {members[0]} and {others[0]} hold different winners" if others else "")
