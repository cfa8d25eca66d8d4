"""The start-up hook: decide the settings, build the one Buffer, and store both in the process-wide state."""

import dataclasses
import enum

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Channel, open_channel
from epautotune.cluster.hardware import device_of
from epautotune.cluster.job import expert_group
from epautotune.config.load import ConfigSource, load_config
from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.log import ensure_visible, logger
from epautotune.results.format import Result
from epautotune.space.grid import untuned_pair
from epautotune.space.rules import check_shape
from epautotune.state import STATE
from epautotune.transports.protocol import Backend, open_backend, synchronize
from epautotune.tuning.decide import Decision, Purpose, decide
from epautotune.tuning.group import TuningGroup, form_group
from epautotune.tuning.result import build_result


class _Group(enum.Enum):
    FROM_CONFIG = enum.auto()


GroupSource = dist.ProcessGroup | _Group | None


def setup(config: ConfigSource, ep_group: GroupSource = _Group.FROM_CONFIG) -> Result:
    """Make `dispatch`, `combine` and `MoE` ready, tuning first if the config asks for it.

    Every rank of the job calls this once, before step 1. `config` is a TOML or YAML path, or a mapping of the same
    tables. `ep_group` is this rank's expert-parallel group, or None if it has no MoE layer. Left out, groups are runs
    of `expert_parallel_degree` consecutive ranks. Calling again with the same config changes nothing.
    """
    if STATE.result is None:
        return start(config, ep_group)
    assert STATE.config is not None
    unchanged = load_config(config).model_dump(exclude={"origin"}) == STATE.config.model_dump(exclude={"origin"})
    if isinstance(ep_group, dist.ProcessGroup) and STATE.backend and STATE.backend.group:
        unchanged &= dist.get_process_group_ranks(ep_group) == dist.get_process_group_ranks(STATE.backend.group)
    if not unchanged:
        raise InputError(
            "setup() was called before with another config or group, and its Buffer and handles may be in use. "
            "Call epautotune.shutdown() on every rank first."
        )
    return STATE.result


def start(
    source: ConfigSource, ep_group: GroupSource = _Group.FROM_CONFIG, cover_default: bool = False, capacity: int = 0
) -> Result:
    """Do the work of `setup`. For comparisons, the buffer can also fit the default and `capacity` tokens."""
    with open_channel() as channel:
        config = load_config(source)
        group, result = _form_group(channel, config, ep_group, None, capacity), None
        if group:
            decision = decide(group, config, Purpose())
            backend, result = _backend_for(group, config, decision, cover_default), decision.result
            check_shape(backend.target, config.origin)  # some transports learn their nodes from the live buffer
            if result.source == "default" and result.tuning is None:  # and their default too
                result = build_result(group, backend.target, untuned_pair(backend.target, config))
            STATE.backend, STATE.settings = backend, result.pair
            _announce(result, decision, config, group)
        STATE.config, STATE.result = config, _share(channel, group, result)
        return STATE.result


def resolve(
    source: ConfigSource,
    ep_group: GroupSource = _Group.FROM_CONFIG,
    device: torch.device | None = None,
    purpose: Purpose = Purpose(),  # noqa: B008
    job_wide: bool = True,
) -> Result:
    """Decide the settings as `setup` does, but leave no buffer in this process.

    Without `job_wide` only the ranks of `ep_group` call this, and no other rank is waited for.
    """
    own = dist.get_process_group_ranks(ep_group) if isinstance(ep_group, dist.ProcessGroup) and not job_wide else None
    with open_channel(members=own) as channel:
        config = load_config(source)
        group, result = _form_group(channel, config, ep_group, device), None
        if group:
            decision = decide(group, config, purpose)
            result = decision.result
            if decision.backend:
                decision.backend.close()
            if not purpose.standalone:
                _announce(result, decision, config, group)
        return _share(channel, group, result)


def shutdown() -> None:
    """Undo `apply` and free the Buffer. Every rank calls this, before it destroys its process group."""
    while STATE.on_shutdown:
        STATE.on_shutdown.pop()()
    backend = STATE.backend
    STATE.backend = STATE.settings = STATE.result = STATE.config = None
    STATE.handles.clear()
    if backend is not None:
        backend.close()


def _form_group(
    channel: Channel, config: Config, ep_group: GroupSource, device: torch.device | None, capacity: int = 0
) -> TuningGroup | None:
    """Join this rank's tuning group. A `device` that is given has no CUDA context yet, and gets none here."""
    ensure_visible()
    if device is None and torch.cuda.is_initialized():
        # A kernel that is still waiting for a peer would take turns on the GPU with the child's.
        synchronize(torch.device("cuda", torch.cuda.current_device()))
    alone = len(channel.members) == 1
    if isinstance(ep_group, _Group):
        channel.all_gather(None)  # making groups is collective, so all ranks must have got this far
        ep_group = None if alone else expert_group(config)
    elif not isinstance(ep_group, dist.ProcessGroup):
        if ep_group not in (None, dist.GroupMember.NON_GROUP_MEMBER):
            raise InputError(f"ep_group is a {type(ep_group).__name__}. Pass a process group, as from get_group().")
        ep_group = None
    device = device or device_of(ep_group, config.deepep.share_gpu)
    group = form_group(channel, config, ep_group, device, alone or ep_group is not None)
    channel.silence_s += config.deepep.startup_timeout_s  # building a buffer holds the GIL, and so the heartbeat
    if group and capacity:
        return dataclasses.replace(group, target=dataclasses.replace(group.target, token_capacity=capacity))
    return group


def _backend_for(group: TuningGroup, config: Config, decision: Decision, cover_default: bool) -> Backend:
    kept, target = decision.backend, decision.backend.target if decision.backend else group.target
    size = target.size([*decision.result.pair, *(target.default(config.deepep) if cover_default else ())])
    if kept and kept.size.covering(size) == kept.size:
        return kept
    if kept:
        kept.close()
    return open_backend(group.target, group.process_group, group.device, size)


def _announce(result: Result, decision: Decision, config: Config, group: TuningGroup) -> None:
    if decision.cache is None:
        return
    path, asked = decision.path, config.deepep.save_to if group.first else None
    if config.deepep.share_gpu:
        logger.warning("ranks share one GPU, so this run checks correctness only and its timings mean nothing")
    if asked or (path is None and not config.deepep.share_gpu):
        path = decision.cache.save_latest(result, asked)
    logger.info("source=%s backend=%s: %s (%s)", result.source, result.backend, result.pair, path or "not saved")


def _share(channel: Channel, group: TuningGroup | None, result: Result | None) -> Result:
    """Give the first tuning group's result to the ranks with no experts, which have waited here on the CPU."""
    speaks = result and group and group.first and group.channel.leads
    offers = channel.gather((bool(result), result.to_json() if result and speaks else None))
    wanted = not all(has_result for has_result, _ in offers)
    text = channel.broadcast(next((text for _, text in offers if text and wanted), None))
    return result or Result.model_validate_json(text)
