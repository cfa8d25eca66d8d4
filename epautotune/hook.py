"""The start-up hook: decide the settings, build the one Buffer, and store both in the process-wide state."""

import enum
from collections.abc import Callable

import torch
import torch.distributed as dist

from epautotune.cluster.channel import open_channel
from epautotune.cluster.hardware import device_of
from epautotune.cluster.job import expert_group
from epautotune.config.load import ConfigSource, load_config
from epautotune.config.schema import Config
from epautotune.config.workload import token_capacity
from epautotune.errors import InputError
from epautotune.log import ensure_visible, logger
from epautotune.results.format import Result
from epautotune.space.defaults import default_pair
from epautotune.space.shapes import check_shape
from epautotune.space.sizes import buffer_size
from epautotune.state import STATE
from epautotune.transports.protocol import Backend, synchronize
from epautotune.transports.registry import open_backend
from epautotune.tuning.decide import Request, Resolution, decide, untuned_result
from epautotune.tuning.group import Cohort, form_cohort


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


def start(config: ConfigSource, group: GroupSource, cover_default: bool = False, capacity: int | None = None) -> Result:
    """`setup`, optionally with a Buffer that also fits the default and `capacity` tokens, for comparisons."""

    def build(cohort: Cohort, config: Config, decided: Resolution) -> Result:
        backend = _backend_for(cohort, config, decided, cover_default, capacity or token_capacity(config))
        result = decided.result
        if backend.target != cohort.target:  # V2 learns its nodes and its default from the live buffer
            check_shape(backend.target, config.origin)
            if result.source == "default" and result.tuning is None:
                result = untuned_result(cohort, backend.target, config)
        STATE.backend, STATE.settings = backend, result.pair
        return result

    STATE.config, STATE.result = _on_all_ranks(config, group, None, Request(token_capacity=capacity), build)
    return STATE.result


def resolve(
    config: ConfigSource, group: GroupSource, device: torch.device | None = None, request: Request | None = None
) -> Result:
    """Decide the settings as `setup` does, but leave no Buffer in this process."""

    def release(cohort: Cohort, config: Config, decided: Resolution) -> Result:
        if decided.worker:
            decided.worker.close()
        return decided.result

    return _on_all_ranks(config, group, device, request or Request(), release)[1]


def shutdown() -> None:
    """Undo `apply` and free the Buffer. Every rank calls this, before it destroys its process group."""
    while STATE.on_shutdown:
        STATE.on_shutdown.pop()()
    backend = STATE.backend
    STATE.backend = STATE.settings = STATE.result = STATE.config = None
    STATE.handles.clear()
    if backend is not None:
        backend.close()


def _on_all_ranks(
    source: ConfigSource,
    group: GroupSource,
    device: torch.device | None,
    request: Request,
    finish: Callable[[Cohort, Config, Resolution], Result],
) -> tuple[Config, Result]:
    ensure_visible()
    if torch.cuda.is_initialized() and not request.standalone:
        # A kernel that is still waiting for a peer would take turns on the GPU with the child's.
        synchronize(torch.device("cuda", torch.cuda.current_device()))
    with open_channel() as channel:
        config = load_config(source)
        alone = len(channel.members) == 1
        if isinstance(group, _Group):
            channel.all_gather(None)  # making groups is collective, so all ranks must have got this far
            group = None if alone else expert_group(config)
        elif not isinstance(group, dist.ProcessGroup):
            if group not in (None, dist.GroupMember.NON_GROUP_MEMBER):
                raise InputError(f"ep_group is a {type(group).__name__}. Pass a process group, as from get_group().")
            group = None
        device = device or device_of(group, config.deepep.share_gpu)
        cohort = form_cohort(channel, config, group, device, alone or group is not None)
        channel.silence_s += config.deepep.startup_timeout_s  # building a Buffer holds the GIL, and so the heartbeat
        result = None
        if cohort:
            decided = decide(cohort, config, request)
            result = finish(cohort, config, decided)
            if not request.standalone:
                _announce(result, decided, config, cohort.first)
        # Ranks with no experts wait here, on the CPU, and get the first cohort's result.
        offers = channel.gather((bool(cohort), result.to_json() if result and _speaks(cohort) else None))
        wanted = not all(has_result for has_result, _ in offers)
        text = channel.broadcast(next((text for _, text in offers if text and wanted), None))
        return config, result or Result.model_validate_json(text)


def _speaks(cohort: Cohort | None) -> bool:
    return cohort is not None and cohort.first and cohort.channel.leads


def _announce(result: Result, decided: Resolution, config: Config, first: bool) -> None:
    if decided.cache is None:
        return
    path, asked = decided.path, config.deepep.save_to if first else None
    if config.deepep.share_gpu:
        logger.warning("ranks share one GPU, so this run checks correctness only and its timings mean nothing")
    if asked or (path is None and not config.deepep.share_gpu):
        path = decided.cache.save_latest(result, asked)
    logger.info("source=%s backend=%s: %s (%s)", result.source, result.backend, result.pair, path or "not saved")


def _backend_for(cohort: Cohort, config: Config, decided: Resolution, cover_default: bool, capacity: int) -> Backend:
    settings = [*decided.result.pair, *(default_pair(cohort.target, config.deepep) if cover_default else ())]
    size, worker = buffer_size(cohort.target, settings), decided.worker
    if worker and worker.backend and worker.size.covering(size) == worker.size:
        return worker.backend
    if worker:
        worker.close()
    return open_backend(cohort.target, cohort.group, cohort.device, size, capacity)
