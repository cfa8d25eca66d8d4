"""The start-up hook: decide the settings, build the one Buffer, and store both in the process-wide state."""

import itertools

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Channel, open_channel
from epautotune.cluster.job import destroy_groups, temporary_groups
from epautotune.config.load import ConfigSource, load_config
from epautotune.config.schema import Config, is_disabled
from epautotune.errors import InputError
from epautotune.live.breakdown import posted_breakdown
from epautotune.live.decider import posted_verdict
from epautotune.live.selector import Selector, home_of, judged, shape_key, with_choice
from epautotune.results.format import Result, Steps
from epautotune.results.summary import breakdown_values, values
from epautotune.space.target import check_shape
from epautotune.state import STATE
from epautotune.transports.protocol import Backend, open_backend
from epautotune.tuning.deaths import MARK
from epautotune.tuning.group import FROM_CONFIG, GroupSource, join_group
from epautotune.tuning.session import Session, build_result
from epautotune.tuning.tuner import Findings


def setup(config: ConfigSource, ep_group: GroupSource = FROM_CONFIG) -> Result:
    """Make `dispatch`, `combine` and `MoE` ready, tuning first if the config asks for it.

    Every rank of the job calls this once, before step 1. `config` is a TOML or YAML path, or a mapping of the same
    tables. `ep_group` is this rank's expert-parallel group, or None if it has no MoE layer. Left out, groups are runs
    of `expert_parallel_degree` consecutive ranks. Calling again with the same config changes nothing.

    The result has the winners by transfer time. `metrics()` says what the job's steps have put in force.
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
    return STATE.result


def start(
    source: ConfigSource, ep_group: GroupSource = FROM_CONFIG, compares: bool = False, capacity: int = 0
) -> Result:
    """Do the work of `setup`.

    For comparisons the winners are in force, and the buffer also fits the baseline, the default and `capacity` tokens.
    """
    with open_channel() as channel:
        config = _load(source)
        group = join_group(channel, config, ep_group, None, capacity)
        session, result = Session(group, config) if group else None, None
        if session:
            session.announce_sizes(ep_group is not FROM_CONFIG)
            result = _start_group(session, compares)
        STATE.config, STATE.result = config, share_result(channel, session, result)
        return STATE.result


def _start_group(session: Session, compares: bool) -> Result:
    group, config = session.group, session.config
    trains = config.deepep.mode == "training" and not compares

    if result := (None if compares else session.untouched()) or session.find():
        # A framework may be about to build a buffer of its own, and across nodes it is unsafe to destroy ours for that.
        in_child = bool(group.target.size(result.pair).rdma_bytes) and not compares
        result = session.check(result, session.new_pairs(result, guarded=trains), child=in_child)
    else:
        result = session.tune()
    tuned = session.for_steps(result) if trains else None
    backend = _backend_for(session, tuned or result, compares, rivals=compares or bool(tuned))
    check_shape(backend.target, config.origin)  # some transports learn their nodes from the live buffer
    if result.source == "default" and result.tuning is None:  # and their default too
        live = build_result(group, backend.target, config, Findings(warnings=result.warnings))
        result = live.model_copy(update={"created": result.created})  # by one clock, so that all ranks have one result
    STATE.backend = session.backend = backend
    STATE.layer = Selector(group.device)
    STATE.layer.fix(result, result.pair)
    if trains and session.start:
        STATE.guard(STATE.layer, session, tuned)
    session.announce(result, tuned)
    return result


def _backend_for(session: Session, result: Result, compares: bool, rivals: bool) -> Backend:
    group, deepep, kept = session.group, session.config.deepep, session.backend
    target = kept.target if kept else group.target
    others = [target.untuned(deepep)] * rivals + [target.default(deepep)] * compares
    size = target.size(itertools.chain(result.pair, *others, *(result.untried if rivals else ())))
    if kept and kept.size.covering(size) == kept.size:
        return kept
    if kept:
        kept.close()
    backend = open_backend(group.target, group.process_group, group.device, size, defer=True)
    if compares or ((result.overrides_framework or is_disabled()) and not size.rdma_bytes):
        backend.build()  # or else our layer's first call does, if there ever is one
    return backend


def tune(config: Config, device: torch.device, force: bool) -> Result:
    """Decide the settings as `setup` does, but leave no buffer in this process, and give `device` no CUDA context."""
    with temporary_groups(), open_channel() as channel:
        group = join_group(channel, config, FROM_CONFIG, device)
        assert group is not None
        session = Session(group, config, force)
        session.announce_sizes()
        result = session.find() or session.tune(standalone=True)
        if session.backend:
            session.backend.close()
        return share_result(channel, session, result)


def share_result(channel: Channel, session: Session | None, result: Result | None) -> Result:
    """Give the first tuning group's result to the ranks with no experts, which have waited here on the CPU."""
    speaks = result and session and session.group.first and session.group.channel.leads
    offers = channel.gather((bool(result), result.to_json() if result and speaks else None))
    wanted = not all(has_result for has_result, _ in offers)
    text = channel.broadcast(next((text for _, text in offers if text and wanted), None))
    return result or Result.model_validate_json(text)


def step() -> None:
    """Mark the end of an optimizer step, on every rank. Only needed where the log says that none was seen."""
    STATE.step()


def metrics() -> dict[str, float | str]:
    """Return a flat dict of numbers and short strings, for wandb or TensorBoard. It is empty before any setup.

    Every key starts with `epautotune/`. Gains are shares of the baseline's time: `gain` of its transfers, and
    `step_gain` of its steps. Of several shapes it shows the one with the most calls. No rank is waited for.
    """
    applied = [held.result for held in STATE.on_shutdown if getattr(held, "result", None)]  # type: ignore[attr-defined]
    selectors = [selector for selector in (*STATE.selectors.values(), STATE.layer) if selector and selector.result]
    result, state, ours = STATE.result, None, True
    if applied and not (applied[-1] is STATE.result and STATE.selectors):
        result, ours = applied[-1], applied[-1] is STATE.result or applied[-1].overrides_framework
    elif selectors:
        selector = max(selectors, key=lambda selector: selector.calls)
        result, state = selector.result, selector.state
        assert result is not None
        ours = selector is STATE.layer or result.overrides_framework or bool(result.steps)
    elif result and result.untried and STATE.config and STATE.config.deepep.search.objective == "step":
        verdict = posted_verdict(shape_key(result))  # this rank has no experts, and may be the one that logs
        result, state = judged(result, verdict) if verdict else (with_choice(result, home_of(result), Steps()), "home")
    if result is None:
        return {}
    breakdown = STATE.job.sampler.breakdown if STATE.job else posted_breakdown() if state and not selectors else None
    found = values(result.model_copy(update={"breakdown": breakdown}))
    if not ours:  # the framework runs settings of its own
        found = {name: found[name] for name in ("source", "backend", "gain", "tuning_s", "warnings") if name in found}
        found |= {name: value for name, value in breakdown_values(breakdown).items() if value is not None}
    return {f"epautotune/{name}": value for name, value in (found | ({"state": state} if state else {})).items()}


def shutdown() -> None:
    """Undo `apply` and free the Buffer. Every rank calls this, before it destroys its process group."""
    STATE.end_steps()
    MARK.close()
    while STATE.on_shutdown:
        STATE.on_shutdown.pop()()
    backend = STATE.backend
    STATE.backend = STATE.layer = STATE.result = STATE.config = None
    STATE.selectors.clear()
    STATE.handles.clear()
    if backend is not None:
        backend.close()
    destroy_groups()


def _load(source: ConfigSource) -> Config:
    config = load_config(source)
    return config.with_deepep(autotune=False, result=None) if is_disabled() else config
