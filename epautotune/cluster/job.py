"""Joining the job through its store, which rank 0 serves unless torchrun does, and cutting it into groups."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from epautotune.cluster.channel import Channel, open_channel
from epautotune.cluster.hardware import group_backend
from epautotune.cluster.launch import Job, RankEnvironment
from epautotune.cluster.placement import group_size, own_address
from epautotune.cluster.processes import skip_teardown
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.transports.registry import PLAIN

_subgroups: list[dist.ProcessGroup] = []  # made here, and not yet destroyed


def agree_on_degree(channel: Channel, config: Config | None) -> None:
    """Raise on all ranks unless they would make the same groups. `config` is None on a rank that brings its own."""
    degrees = channel.gather(config and (config.parallelism.expert_parallel_degree or len(channel.members)))
    for rank, degree in zip(channel.members, degrees, strict=False):
        if degree == degrees[0]:
            continue
        if None in (degree, degrees[0]):
            raise InputError(
                f"only one of ranks {channel.rank} and {rank} passed ep_group to setup(). "
                "Pass it on every rank (None where there is no MoE layer), or on none."
            )
        raise InputError(
            f"ranks disagree on [parallelism] expert_parallel_degree: rank {channel.rank} has {degrees[0]}, and "
            f"rank {rank} has {degree}. Give all ranks the same config."
        )
    channel.broadcast()


def expert_group(config: Config) -> dist.ProcessGroup:
    """Collective. This rank's run of `expert_parallel_degree` consecutive ranks, which lasts until `destroy_groups`."""
    size = group_size(config, dist.get_world_size())
    if size == dist.get_world_size():
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    _subgroups.append(dist.new_subgroups(size)[0])
    return _subgroups[-1]


def destroy(group: dist.ProcessGroup | None = None) -> None:
    """Destroy a process group, or all of them.

    torch 2.6 frees a group with the GIL held and waits for gloo's threads, which need the GIL to free the last
    collective's tensors. A back end that is freed after its group releases the GIL for that wait.
    """
    cpu = torch.device("cpu")
    for each in dist.distributed_c10d._world.pg_map if group is None else [group]:
        if cpu in each._device_types:
            weakref.finalize(each, id, each._get_backend(cpu))
    dist.destroy_process_group(group)


def destroy_groups(keep: int = 0) -> None:
    """Destroy the groups that `expert_group` made, except the first `keep`. Their buffers must be freed already."""
    while len(_subgroups) > keep:
        with contextlib.suppress(ValueError):  # it went with the default group
            destroy(_subgroups.pop())


@contextlib.contextmanager
def temporary_groups() -> Iterator[None]:
    """Destroy the groups made in the block. After an error they stay, as that could wait for a rank that has gone."""
    before = len(_subgroups)
    yield
    destroy_groups(before)


def join(place: RankEnvironment, load: Callable[[], Config]) -> tuple[Config, Job]:
    """Start the default process group, without touching the GPU. A config that one rank cannot load stops all."""
    with open_channel(open_store(place), place.rank, place.world_size) as channel:
        config = load()
        device = _device(place, config)
        kinds = channel.gather(device.type)
        if len(set(kinds)) > 1:
            raise RunError(
                f"rank {kinds.index('cpu')} sees no GPU, but rank {kinds.index('cuda')} does. "
                "Check the driver and CUDA_VISIBLE_DEVICES on its node."
            )
        agree_on_degree(channel, config)
    backend = group_backend(device, config.deepep.share_gpu)
    if backend == "gloo":
        skip_teardown()
    store = dist.PrefixStore("job", channel.store)  # free of the addresses and reports from before a restart
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size)
    return config, Job(place.rank, place.world_size, place.local_rank, device)


def _device(place: RankEnvironment, config: Config) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus == 0 or (place.local_size > gpus and config.deepep.backend == PLAIN.name):
        return torch.device("cpu")
    if config.deepep.share_gpu:
        return torch.device("cuda", 0)
    if place.local_size > gpus:
        raise InputError(
            f"{place.local_size} ranks run on this host, which shows {gpus} GPUs. Start fewer ranks, "
            "or run on the CPU with CUDA_VISIBLE_DEVICES set to nothing."
        )
    return torch.device("cuda", place.local_rank % gpus)  # srun may show each task only its own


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
