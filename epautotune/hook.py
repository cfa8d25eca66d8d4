"""The start-up hook: decide the settings, build the one Buffer, and store both in the process-wide state."""

import itertools

import torch
import torch.distributed as dist

from epautotune.cluster.channel import open_channel
from epautotune.cluster.job import destroy_groups, temporary_groups
from epautotune.config.load import ConfigSource, load_config
from epautotune.config.schema import Config, is_disabled
from epautotune.errors import InputError
from epautotune.results.format import Result
from epautotune.space.target import check_shape
from epautotune.state import STATE
from epautotune.steps.board import Board
from epautotune.steps.start import start_steps
from epautotune.transports.protocol import Backend, open_backend
from epautotune.tuning.announcing import announce, announce_sizes
from epautotune.tuning.decide import Decision, Purpose, decide
from epautotune.tuning.group import TuningGroup
from epautotune.tuning.joining import FROM_CONFIG, GroupSource, join_group, share_result
from epautotune.tuning.result import build_result
from epautotune.tuning.tuner import Findings


def setup(config: ConfigSource, ep_group: GroupSource = FROM_CONFIG) -> Result:
    """Make `dispatch`, `combine` and `MoE` ready, tuning first if the config asks for it.

    Every rank of the job calls this once, before step 1. `config` is a TOML or YAML path, or a mapping of the same
    tables. `ep_group` is this rank's expert-parallel group, or None if it has no MoE layer. Left out, groups are runs
    of `expert_parallel_degree` consecutive ranks. Calling again with the same config changes nothing.
    """
    if STATE.result is None:
        return start(config, ep_group)
    assert STATE.config is not None
    unchanged = _load(config).model_dump(exclude={"origin"}) == STATE.config.model_dump(exclude={"origin"})
    if isinstance(ep_group, dist.ProcessGroup) and STATE.backend and STATE.backend.group:
        unchanged &= dist.get_process_group_ranks(ep_group) == dist.get_process_group_ranks(STATE.backend.group)
    if not unchanged:
        raise InputError(
            "setup() was called before with another config or group, and its Buffer and handles may be in use. "
            "Call epautotune.shutdown() on every rank first."
        )
    return STATE.stepper.result if STATE.stepper and STATE.stepper.for_layer else STATE.result


def start(
    source: ConfigSource, ep_group: GroupSource = FROM_CONFIG, compares: bool = False, capacity: int = 0
) -> Result:
    """Do the work of `setup`. For comparisons, the buffer also fits the baseline, the default and `capacity` tokens."""
    with open_channel() as channel:
        config = _load(source)
        group, result = join_group(channel, config, ep_group, None, capacity), None
        board = Board(channel.store, "plan")
        if group:
            announce_sizes(config, group, ep_group is not FROM_CONFIG)
            steps = group.first and not compares  # two comparisons at once would disturb each other
            decision = decide(group, config, Purpose(builds=True, compares=compares, steps=steps))
            backend, result = _backend_for(group, config, decision, compares), decision.result
            check_shape(backend.target, config.origin)  # some transports learn their nodes from the live buffer
            if result.source == "default" and result.tuning is None:  # and their default too
                result = build_result(group, backend.target, config, Findings(warnings=result.warnings))
            if steps and result.untried:
                STATE.end_steps()
                STATE.stepper = start_steps(decision, group, config, board, decides=group.channel.leads)
                STATE.stepper.for_layer, result = True, STATE.stepper.result
            STATE.backend, STATE.settings = backend, result.pair
            announce(decision._replace(result=result), config, group, steps)
        STATE.config, STATE.result = config, share_result(channel, group, result)
        if not (group or compares) and STATE.result.finalists and STATE.result.source != "file":
            STATE.board = board
        return STATE.result


def resolve(
    source: ConfigSource,
    ep_group: GroupSource = FROM_CONFIG,
    device: torch.device | None = None,
    purpose: Purpose = Purpose(),  # noqa: B008
    job_wide: bool = True,
) -> Result:
    """Decide the settings as `setup` does, but leave no buffer in this process.

    Without `job_wide` only the ranks of `ep_group` call this, and no other rank is waited for.
    """
    own = dist.get_process_group_ranks(ep_group) if isinstance(ep_group, dist.ProcessGroup) and not job_wide else None
    with temporary_groups(), open_channel(members=own) as channel:
        config = _load(source)
        group, result = join_group(channel, config, ep_group, device), None
        if group:
            announce_sizes(config, group, ep_group is not FROM_CONFIG)
            decision = decide(group, config, purpose)
            result = decision.result
            if decision.backend:
                decision.backend.close()
            if not purpose.standalone:
                announce(decision._replace(result=result), config, group)
        return share_result(channel, group, result)


def step() -> None:
    """Mark the end of an optimizer step, on every rank. Only needed where the log says that none was seen."""
    if STATE.stepper:
        STATE.stepper.mark()


def shutdown() -> None:
    """Undo `apply` and free the Buffer. Every rank calls this, before it destroys its process group."""
    STATE.end_steps()
    while STATE.on_shutdown:
        STATE.on_shutdown.pop()()
    backend = STATE.backend
    STATE.backend = STATE.settings = STATE.result = STATE.learnt = STATE.config = STATE.board = None
    STATE.handles.clear()
    if backend is not None:
        backend.close()
    destroy_groups()


def _load(source: ConfigSource) -> Config:
    config = load_config(source)
    return config.with_deepep(autotune=False, result=None) if is_disabled() else config


def _backend_for(group: TuningGroup, config: Config, decision: Decision, compares: bool) -> Backend:
    kept, target = decision.backend, decision.backend.target if decision.backend else group.target
    rivals = [*target.untuned(config.deepep), *target.default(config.deepep)] if compares else []
    size = target.size(itertools.chain(decision.result.pair, rivals, *decision.result.untried))
    if kept and kept.size.covering(size) == kept.size:
        return kept
    if kept:
        kept.close()
    backend = open_backend(group.target, group.process_group, group.device, size, defer=True)
    # With nothing to apply, another framework may be about to build a buffer of its own, and a second is unsafe.
    if decision.result.overrides_framework or (is_disabled() and not size.rdma_bytes):
        backend.build()
    return backend
