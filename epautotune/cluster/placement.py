"""Which ranks form a group, and whether DeepEP can run on the hosts they are on. Needs no torch."""

import os
import socket
from collections.abc import Sequence

from epautotune.config.schema import Config
from epautotune.config.workload import workload_of
from epautotune.errors import InputError
from epautotune.space.shapes import check_shape
from epautotune.space.target import NVLINK_DOMAIN, BackendName, Gpu, Target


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


def check_group(config: Config, size: int, backend: BackendName, release: str = "", gpu: str = "") -> None:
    """Refuse a shape before any rank starts. V2 counts as one node: only NCCL knows which hosts share NVLink."""
    check_shape(Target(backend, release, Gpu(gpu, 0), workload_of(config, size, backend)), config.origin)


def check_v1_placement(ranks: Sequence[int], hosts: Sequence[str]) -> None:
    """`ranks` are a group's global ranks in group order, and `hosts` theirs."""
    for start in range(0, len(ranks), NVLINK_DOMAIN):
        run = slice(start, start + NVLINK_DOMAIN)
        if len(names := list(dict.fromkeys(hosts[run]))) > 1:
            raise InputError(
                f"ranks {', '.join(map(str, ranks[run]))} of an expert-parallel group are spread over the hosts "
                f"{', '.join(names)}, but DeepEP V1 needs each run of {NVLINK_DOMAIN} group ranks (or a whole smaller "
                "group) on one host, as they map each other's memory. Make expert parallelism the innermost "
                f'dimension on nodes of {NVLINK_DOMAIN} GPUs, or set [deepep] backend = "deepep-v2" or "torch".'
            )
