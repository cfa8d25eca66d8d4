"""Opening the job's key-value store, which rank 0 serves unless torchrun does."""

import contextlib
import os

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from epautotune.cluster.launch import RankEnvironment
from epautotune.cluster.placement import own_address
from epautotune.errors import RunError


def open_store(place: RankEnvironment) -> dist.Store:
    if place.world_size == 1:
        return dist.HashStore()
    try:
        if place.listens is None:
            return next(dist.rendezvous("env://", place.rank, place.world_size))[0]
        return _through_first_node(place, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"the ranks could not meet ({cause}). Check MASTER_ADDR and MASTER_PORT.") from None


def _through_first_node(place: RankEnvironment, address: str, port: int) -> dist.Store:
    """Learn at MASTER_ADDR, as a rule the step's first node, where rank 0 serves the store.

    Slurm lists nodes by name but may number tasks by topology, and tells no task where task 0 is.
    """
    first = dist.TCPStore(address, port, None, bool(place.listens), default_pg_timeout, wait_for_workers=False)
    if place.rank == 0:
        store = dist.TCPStore(
            own_address(address) or address, 0, None, True, default_pg_timeout, wait_for_workers=False
        )
        first.set("store", f"{store.host} {store.port}")
    else:
        host, served_at = first.get("store").decode().split()
        store = dist.TCPStore(host, int(served_at), timeout=default_pg_timeout)
    if first.add("arrived", 1) == place.world_size:
        first.set("all arrived", "")
    if place.listens:
        with contextlib.suppress(dist.DistNetworkError):  # the other listener was the one in use, and has closed
            first.wait(["all arrived"])
    return store
