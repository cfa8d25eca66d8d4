"""Joining the job's process group, and cutting it into expert-parallel groups."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from epautotune.cluster.channel import open_channel
from epautotune.cluster.exit import skip_teardown
from epautotune.cluster.hardware import group_backend
from epautotune.cluster.launch import RankEnvironment
from epautotune.cluster.placement import group_size
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError


@dataclass(frozen=True)
class Job:
    rank: int
    world_size: int
    local_rank: int
    device: torch.device


def expert_group(config: Config) -> dist.ProcessGroup:
    """Collective. This rank's run of `expert_parallel_degree` consecutive ranks."""
    size = group_size(config, dist.get_world_size())
    group = dist.group.WORLD if size == dist.get_world_size() else dist.new_subgroups(size)[0]
    assert group is not None
    return group


def join(place: RankEnvironment, load: Callable[[], Config]) -> tuple[Config, Job]:
    """Start the default process group, without touching the GPU. A config that one rank cannot load stops all."""
    try:
        store = dist.HashStore()
        if place.world_size > 1:
            store, _, _ = next(dist.rendezvous("env://", place.rank, place.world_size))
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"the ranks could not meet ({cause}). Check MASTER_ADDR and MASTER_PORT.") from None
    with open_channel(store, place.rank, place.world_size) as channel:
        config = load()
        device = _device(place, config)
        kinds = channel.all_gather(device.type)
        if len(set(kinds)) > 1:
            raise RunError(
                f"rank {kinds.index('cpu')} sees no GPU, but rank {kinds.index('cuda')} does. "
                "Check the driver and CUDA_VISIBLE_DEVICES on its node."
            )
    backend = group_backend(device, config.deepep.share_gpu)
    if backend == "gloo":
        skip_teardown()
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size)
    return config, Job(place.rank, place.world_size, place.local_rank, device)


def _device(place: RankEnvironment, config: Config) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus == 0 or (place.local_size > gpus and config.deepep.backend == "torch"):
        return torch.device("cpu")
    if config.deepep.share_gpu:
        return torch.device("cuda", 0)
    if place.local_size > gpus:
        raise InputError(
            f"{place.local_size} ranks run on this host, which shows {gpus} GPUs. Start fewer ranks, "
            "or run on the CPU with CUDA_VISIBLE_DEVICES set to nothing."
        )
    return torch.device("cuda", place.local_rank % gpus)  # srun may show each task only its own
