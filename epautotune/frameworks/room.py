"""Fits a framework's buffer and the candidates to each other."""

import contextlib
import dataclasses

import torch

from epautotune.cluster.hardware import gpu_of
from epautotune.config.schema import Config, target_of
from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.frameworks.shape import config_for
from epautotune.results.fit import with_baseline
from epautotune.search.candidates import build_space
from epautotune.space.settings import Pair
from epautotune.space.target import Target
from epautotune.transports.patch import BufferInfo

_ROW_STEP = 256


def room_for(switch: Config, info: BufferInfo, release: str, device: torch.device) -> list[Pair]:
    """List the candidates' extremes for a buffer that is being built, when only its ranks and its width are known."""
    for hidden in (info.hidden, info.hidden // _ROW_STEP * _ROW_STEP):  # a width that is only a bound may be illegal
        with contextlib.suppress(InputError):  # which the first dispatch reports
            return _extremes(switch, info._replace(hidden=hidden or info.hidden), release, device)
    return []


def _extremes(switch: Config, info: BufferInfo, release: str, device: torch.device) -> list[Pair]:
    config = config_for(switch, info, info.num_ranks, 1, device, num_tokens=1)
    target = target_of(config, info.transport, release, gpu_of(device), info.num_ranks, info.num_nodes)
    target = with_baseline(target, config)
    if not config.deepep.autotune:
        return [target.untuned(config.deepep)]
    space = build_space(target, fitting_the_baseline(config, switch, target))
    settings = [setting for candidates in space.candidates.values() for setting in candidates]
    largest = {max(settings, key=lambda setting: target.size([setting])[part]) for part in range(len(space.size))}
    return [Pair(setting._replace(op="dispatch"), setting._replace(op="combine")) for setting in sorted(largest)]


def fitting_the_baseline(config: Config, switch: Config, target: Target) -> Config:
    """Raise our own limit on the buffer to what the job takes anyway."""
    limit_mb, needed = config.deepep.search.max_buffer_mb, target.size(target.untuned(config.deepep)).total_bytes
    if switch.deepep.search.max_buffer_mb or not limit_mb or limit_mb * MB >= needed or target.transport.fixed_bytes:
        return config
    return _limited(config, needed)


def fitting_the_room(config: Config, target: Target) -> Config:
    """Lower the limit to a buffer that is too small for some candidates, so that its winners get a key of their own."""
    assert target.room is not None
    if target.transport.fixed_bytes or not config.deepep.autotune:
        return config
    wanted, room = build_space(dataclasses.replace(target, room=None), config).size, target.room
    enough = wanted.nvl_bytes <= room.nvl_bytes and wanted.rdma_bytes <= room.rdma_bytes
    least = target.size(target.untuned(config.deepep)).total_bytes
    return config if enough else _limited(config, max(min(wanted.total_bytes, room.total_bytes), least))


def _limited(config: Config, num_bytes: int) -> Config:
    return config.with_deepep(search=config.deepep.search.model_copy(update={"max_buffer_mb": num_bytes / MB}))
