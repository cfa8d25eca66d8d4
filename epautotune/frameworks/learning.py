"""From a framework's dispatch to the settings for its shape: the cache, another group's tune, or children."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from epautotune.cluster.channel import Channel, open_channel
from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.frameworks.offline import offer_config
from epautotune.frameworks.room import fitting_the_baseline, fitting_the_room
from epautotune.frameworks.shape import config_for, routing_of, states_baseline, with_ids
from epautotune.log import logger
from epautotune.results.cache import Cache, digest_of
from epautotune.results.format import Result
from epautotune.space.settings import Pair
from epautotune.state import STATE
from epautotune.steps.board import Board
from epautotune.steps.start import start_steps
from epautotune.steps.stepper import Stepper
from epautotune.transports.patch import Dispatch, Patch
from epautotune.transports.protocol import DeepEPBackend
from epautotune.tuning.announcing import announce
from epautotune.tuning.decide import Decision, Purpose, agree_on_baseline, decide, new_pairs
from epautotune.tuning.group import TuningGroup, form_group
from epautotune.tuning.sharing import SharedTunes, timeout_s


class Learnt(NamedTuple):
    result: Result
    group: TuningGroup
    config: Config
    cache: Cache | None  # on the lead
    stepper: Stepper | None  # if this shape's finalists take turns in the job's steps


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide tensor ops from checkpointing and other modes, for which a pass must equal its recomputation."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def learn(
    switch: Config, patch: Patch, buffer: Any, call: Dispatch, own: Pair | None, num_tokens: int, steps: bool
) -> Learnt:
    """Find the settings for a call's shape. Collective over its expert-parallel group, and over no other rank.

    `steps` says that this is the shape whose finalists may take turns in the job's steps.
    """
    with open_channel(members=dist.get_process_group_ranks(buffer.group)) as channel, unseen():
        config, group, own = _agree_on_shape(channel, switch, patch, buffer, call, own, num_tokens)
        target = group.target
        admit = functools.partial(patch.check_room, buffer, call.hidden)
        if own is None:
            admit(group.target.untuned(config.deepep))
        config = fitting_the_room(fitting_the_baseline(config, switch, group.target), group.target)
        peers = SharedTunes(timeout_s(buffer.group, call.device))
        STATE.on_shutdown.append(peers.forget)
        speaks = channel.leads and peers.first_to(
            f"describe {dataclasses.replace(target.workload, num_tokens=0)} {own}"
        )
        if speaks:
            _describe(group)
        lent = cast(type[DeepEPBackend], target.transport.backend).borrow(group.target, buffer, call.device)
        purpose = Purpose(builds=True, lent=lent, admit=admit, steps=steps, peers=peers)
        decision = decide(group, config, purpose)
        for pair in new_pairs(decision.result, purpose):
            admit(pair)
        if len(set(channel.all_gather(digest_of([decision.result.pair, decision.result.untried])))) > 1:
            raise InputError("the ranks of one group came to different winners")
        stepper = _stepper(decision, group, config, peers) if steps else None
        if stepper:
            patch.prepare_turns(buffer, decision.result.untried)
        result = stepper.result if stepper else decision.result
        if peers.claimed or (speaks and result.source == "cache") or (speaks and not result.tuning):
            announce(decision._replace(result=result), config, group, bool(stepper))
        if peers.claimed and decision.cache and result.source == "default":
            offer_config(config, group, decision.cache)
        channel.barrier()  # or a rank that fails last would be alone on the framework's settings
        return Learnt(result, group, config, decision.cache, stepper)


def _agree_on_shape(
    channel: Channel, switch: Config, patch: Patch, buffer: Any, call: Dispatch, own: Pair | None, num_tokens: int
) -> tuple[Config, TuningGroup, Pair | None]:
    """Return the config and group that all ranks tune for, and the job's own settings if they are the baseline."""
    info, stated = patch.info(buffer, call.hidden), switch.deepep
    if call.routing_map is not None:
        call = with_ids(call, call.routing_map, channel)
    # A formula may read each host's link rates, so the ranks' own settings can differ.
    replaceable = states_baseline(switch) and own in (None, patch.default(buffer, call))
    offers = channel.all_gather([num_tokens, own.num_sms if own else 0, not replaceable])
    num_tokens, own_sms, keeps_own = map(max, zip(*offers, strict=True))
    if keeps_own and own is None:
        raise InputError(
            "the framework made its settings before epautotune was switched on, so they cannot be read. "
            "Switch it on earlier, or name them in [deepep] baseline"
        )
    own = own.at(own_sms) if own and info.transport.shares_sms else own
    own = own if keeps_own else None
    num_tokens = stated.num_tokens or max(num_tokens, 1)
    serving = torch.is_inference_mode_enabled() and "mode" not in stated.model_fields_set
    config = config_for(
        *(switch, info, call.num_experts, call.top_k, call.device),
        num_tokens=min(num_tokens, call.capacity or num_tokens),
        max_tokens=call.capacity or None,
        fp8=call.fp8,
        mode="inference" if serving else stated.mode,
    )
    group = form_group(channel, config, buffer.group, call.device)
    assert group is not None
    channel.silence_s += stated.startup_timeout_s
    target = dataclasses.replace(group.target, baseline=own, room=patch.room(buffer))
    routing = None if "routing" in stated.search.model_fields_set else routing_of(call, target.workload.num_tokens)
    group = dataclasses.replace(group, target=target, routing=routing, baseline_source="framework" if own else "config")
    return config, agree_on_baseline(group, config.with_deepep(baseline=None) if own else config), own


def _stepper(decision: Decision, group: TuningGroup, config: Config, peers: SharedTunes) -> Stepper | None:
    """Join the job's comparison in steps. Only one runs at a time, as two would disturb each other."""
    earlier, finalists = STATE.stepper, decision.result.untried
    if earlier and earlier.for_layer:
        return None
    if earlier and earlier.tuned.untried == finalists and earlier.tuned.workload == decision.result.workload:
        return earlier
    turn, first_step = (earlier.turn + 1, earlier.step) if earlier else (0, 0)
    STATE.end_steps()
    if not finalists:
        return None
    claim = peers.claim_steps(turn, digest_of(finalists)) if group.channel.leads else None
    if not group.channel.broadcast(bool(claim)):
        return None
    store, key, decides = claim or (group.channel.store, "", False)
    STATE.stepper = start_steps(decision, group, config, Board(store, key), decides, first_step)
    STATE.stepper.turn = turn
    return STATE.stepper


def _describe(group: TuningGroup) -> None:
    work, target = group.target.workload, group.target
    assert target.baseline is not None
    logger.info(
        "%s, %d ranks x %d tokens, hidden %d, top-%d of %d. The job's own setting is %d SMs",
        *(target.transport.title, work.num_ranks, work.num_tokens, work.hidden, work.top_k, work.num_experts),
        target.baseline.num_sms,
    )
