"""Which ranks form a group, and whether DeepEP can run on the hosts they are on. Needs no torch."""

import os
import socket
from collections import Counter
from collections.abc import Mapping

from epautotune.config.schema import Config
from epautotune.config.workload import target_of
from epautotune.errors import InputError
from epautotune.space.rules import check_shape
from epautotune.space.target import Gpu
from epautotune.transports.base import Transport


def node_name() -> str:
    """The name by which an operator knows this host."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def group_size(config: Config, world_size: int) -> int:
    size = config.parallelism.expert_parallel_degree or world_size
    if world_size % size:
        raise InputError(
            f"{config.origin}: [parallelism] expert_parallel_degree = {size} does not divide the job's {world_size} "
            f"rank(s). Start a multiple of {size} ranks, or change it."
        )
    return size


def check_group(config: Config, size: int, transport: Transport, release: str = "", gpu: str = "") -> None:
    """Refuse a shape before any rank starts. It counts as on one node: only NCCL knows which hosts share NVLink."""
    check_shape(target_of(config, transport, release, Gpu(gpu, 0), size), config.origin)


def sharing_gpus(gpu_ids: Mapping[int, str]) -> list[int]:
    """List the ranks whose GPU another of them has too. A rank without one has an empty id."""
    users = Counter(gpu_ids.values())
    return [rank for rank, gpu in gpu_ids.items() if gpu and users[gpu] > 1]
