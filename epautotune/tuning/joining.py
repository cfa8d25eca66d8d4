"""The first and the last step of a start, which involve every rank that was called: finding groups, and sharing."""

import dataclasses
import enum

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Channel
from epautotune.cluster.hardware import device_of
from epautotune.cluster.job import agree_on_degree, expert_group
from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.log import ensure_visible
from epautotune.results.format import Result
from epautotune.transports.protocol import synchronize
from epautotune.tuning.decide import agree_on_baseline
from epautotune.tuning.group import TuningGroup, form_group


class _Group(enum.Enum):
    FROM_CONFIG = enum.auto()


FROM_CONFIG = _Group.FROM_CONFIG
GroupSource = dist.ProcessGroup | _Group | None


def join_group(
    channel: Channel, config: Config, ep_group: GroupSource, device: torch.device | None, capacity: int = 0
) -> TuningGroup | None:
    """Join this rank's tuning group. A `device` that is given has no CUDA context yet, and gets none here."""
    ensure_visible()
    if device is None and torch.cuda.is_initialized():
        # A kernel that is still waiting for a peer would take turns on the GPU with the child's.
        synchronize(torch.device("cuda", torch.cuda.current_device()))
    alone = len(channel.members) == 1
    agree_on_degree(channel, config if isinstance(ep_group, _Group) else None)  # making groups is collective
    if isinstance(ep_group, _Group):
        ep_group = None if alone else expert_group(config)
    elif not isinstance(ep_group, dist.ProcessGroup):
        if ep_group not in (None, dist.GroupMember.NON_GROUP_MEMBER):
            raise InputError(f"ep_group is a {type(ep_group).__name__}. Pass a process group, as from get_group().")
        ep_group = None
    device = device or device_of(ep_group, config.deepep.share_gpu)
    group = form_group(channel, config, ep_group, device, alone or ep_group is not None)
    channel.silence_s += config.deepep.startup_timeout_s  # building a buffer holds the GIL, and so the heartbeat
    if group and capacity:
        group = dataclasses.replace(group, target=dataclasses.replace(group.target, token_capacity=capacity))
    return group and agree_on_baseline(group, config)


def share_result(channel: Channel, group: TuningGroup | None, result: Result | None) -> Result:
    """Give the first tuning group's result to the ranks with no experts, which have waited here on the CPU."""
    speaks = result and group and group.first and group.channel.leads
    offers = channel.gather((bool(result), result.to_json() if result and speaks else None))
    wanted = not all(has_result for has_result, _ in offers)
    text = channel.broadcast(next((text for _, text in offers if text and wanted), None))
    return result or Result.model_validate_json(text)
