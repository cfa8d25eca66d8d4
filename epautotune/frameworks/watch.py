"""The policy behind the switch: it watches a framework's calls, and gives each shape a selector and a session."""

import atexit
import contextlib
import dataclasses
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from epautotune.cluster.channel import Notices, Orders, OutOfStep, open_channel
from epautotune.cluster.guest import own_imports, passing_signals
from epautotune.cluster.hardware import device_of
from epautotune.cluster.processes import CALLS, IN_USE, is_launcher, name_untuned
from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.frameworks.serving import Server, calling_server
from epautotune.frameworks.shape import agree_on_shape, offer_config, room_for, states_baseline
from epautotune.live.selector import Selector, home_of, with_choice
from epautotune.log import logger
from epautotune.results.cache import digest_of
from epautotune.results.fit import starved_gemms
from epautotune.results.format import Result
from epautotune.space.settings import Op, Pair, Setting
from epautotune.state import STATE
from epautotune.transports.installed import LOW_LATENCY, Installed, notice_calls
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, PatchPolicy, in_backward, is_capturing
from epautotune.transports.protocol import DeepEPBackend
from epautotune.transports.registry import TRANSPORTS
from epautotune.tuning.session import FAR_OFF, Session, SharedTunes, timeout_s

_REVIEWS = frozenset(4**power for power in range(1, 9))  # forward dispatches at which the tuned size is reviewed
_MOST_WARMUP = 1024  # forward dispatches, after which tokens that all go one way are the job's own
_SERVER_START = 256  # forward dispatches, after which a server may have clients
_LEAST_PREFILL, _USUAL_PREFILL = 256, 4096  # tokens, for a server that does not tell


@dataclass
class _Shape:
    """One kind of layer on one buffer. It changes only by counts of calls, which are equal throughout a group."""

    call: Dispatch  # the latest forward one
    selector: Selector
    own: dict[Op, Setting | None] = field(default_factory=dict)
    theirs: Pair | None = None  # the framework's own settings, which it is left to pass itself
    tuned_tokens: int = 0  # 0 until something is learnt, as during a dummy warm-up
    tokens: deque[int] = field(default_factory=lambda: deque(maxlen=512))
    reviews: Orders | None = None
    combined: bool = False
    serves: bool = False  # so far, as it was met under inference_mode
    in_server: bool = False


class OwnSettings(PatchPolicy):
    """Leaves every call to the framework, whose buffer takes the place of `setup`'s."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def before_call(self, patch: Patch, op: Op, buffer: Any, call: Call) -> None:
        if "DeepEP" not in IN_USE:
            IN_USE.add("DeepEP")
            if patch.info(buffer, 0).rank == 0:  # for the job's first rank, which may have no experts
                Notices(CALLS).is_first(CALLS)

    def before_low_latency(self) -> None:
        name_untuned(LOW_LATENCY)

    def give_up_backend(self) -> DeepEPBackend | None:
        """Take `setup`'s back end out of the state, so that neither the layer nor `shutdown` touches it again."""
        if not isinstance(backend := STATE.backend, DeepEPBackend):
            return None
        STATE.backend = STATE.layer = None
        return backend


class Watcher(OwnSettings):
    """The policy for one transport. `known` is a result that this process has already."""

    patch: Patch

    def __init__(self, config: Config, installed: Installed, known: Result | None = None) -> None:
        super().__init__()
        self._config, self._release, self._known = config, installed.release, known
        self._shapes: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Shape]] = weakref.WeakKeyDictionary()
        self._last: _Shape | None = None
        self._on_the_store = contextlib.ExitStack()
        self._differentiated = False  # autograd has made a dispatch, so this job does not only serve

    def settings(self, info: BufferInfo) -> Pair | None:
        shape = self._last
        return shape.selector.pair if shape and shape.selector.pair != shape.theirs else None

    def before_call(self, patch: Patch, op: Op, buffer: Any, call: Call) -> None:
        if call.get("handle") is None:
            self._fresh_dispatch(buffer, call)
        elif op == "dispatch":
            self._backward_dispatch(buffer, call)
        elif (shape := self._last) and not shape.combined and patch.row_width(call) == shape.call.hidden:
            shape.combined = True
            if (own := shape.own | patch.own_settings("combine", buffer, call)) != shape.own:
                shape.own = own
                self._learn(shape, buffer, shape.call.num_tokens)

    def make(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        try:
            return STATE.transfer(proceed, buffer, functools.partial(self.patch.rows_received, op, call))
        except Exception:
            if self._last and call.get("handle") is None and not in_backward():
                self._last.selector.failed()
            raise

    def _backward_dispatch(self, buffer: Any, call: Call) -> None:
        self._differentiated = self._differentiated or in_backward()
        shapes, shape = self._shapes.get(buffer, {}), self._last
        if len(shapes) > 1:
            width = self.patch.row_width(call)
            shape = max(shapes.values(), key=lambda shape: (shape.call.hidden == width, shape.selector.open))
        if shape:
            shape.selector.backward(recomputes=False)

    def _fresh_dispatch(self, buffer: Any, call: Call) -> None:
        try:
            seen = self.patch.dispatch_of(buffer, call)
        except (KeyError, AttributeError, IndexError):  # DeepEP says best what is wrong with the call
            self._last = None
            return
        shapes, key = self._shapes.get(buffer) or self._shapes.setdefault(buffer, {}), seen[:4]
        if (shape := shapes.get(key)) is None:
            shape = shapes[key] = _Shape(seen, Selector(seen.device))
            STATE.selectors[self.patch.transport.name, self.patch.info(buffer, 0).num_ranks, key] = shape.selector
            weakref.finalize(buffer, shape.selector.retire).atexit = False
            self._release_with_the_group()
            super().before_call(self.patch, "dispatch", buffer, call)
            shape.own = self.patch.own_settings("dispatch", buffer, call)
            if "combine" in shape.own:  # or else the first combine will show it
                self._learn(shape, buffer, seen.num_tokens)
        self._last = shape
        if shape.in_server and self.patch.own_settings("dispatch", buffer, call)["dispatch"] != shape.own["dispatch"]:
            self._last = None  # vLLM lowers its SM count for the batches that it overlaps
        if in_backward():
            shape.selector.backward(recomputes=True)
            return
        shape.call = seen
        shape.tokens.append(seen.num_tokens)
        if shape.reviews and shape.selector.forwards + 1 in _REVIEWS:
            self._review(shape, buffer, shape.reviews)
        if shape.serves and self._trains_after_all():
            self._learn(shape, buffer, seen.num_tokens)
        shape.selector.forward(seen.num_tokens, self.patch.is_recorded(call))

    def _release_with_the_group(self) -> None:
        """Let go of the job's store when the default group ends, or a new group on that port would find its keys."""
        if self._release_all not in STATE.on_shutdown:
            self._on_the_store.callback(notice_calls(dist.distributed_c10d, "_update_default_pg", self._release_all))
            STATE.on_shutdown.append(self._release_all)

    def _release_all(self) -> None:
        if self._release_all in STATE.on_shutdown:
            STATE.on_shutdown.remove(self._release_all)
        for shape in (shape for shapes in self._shapes.values() for shape in shapes.values()):
            shape.reviews = None
        self._last = None
        STATE.end_steps()
        self._on_the_store.close()

    def _trains_after_all(self) -> bool:
        """Tell whether a shape that was met under inference_mode, as in a first validation, is now trained."""
        stated = "mode" in self._config.deepep.model_fields_set
        return self._differentiated and not stated and not torch.is_inference_mode_enabled()

    def _review(self, shape: _Shape, buffer: Any, orders: Orders) -> None:
        """Learn once a dummy warm-up is over, and again if most tokens now travel in far larger calls."""
        if is_capturing(shape.call.device):
            return
        if not shape.tuned_tokens:
            self._learn(shape, buffer, shape.call.num_tokens)
            return
        recent = np.sort(list(shape.tokens)[len(shape.tokens) // 2 :])
        typical = orders.agree(int(recent[recent.cumsum().searchsorted(recent.sum() / 2)]))
        if typical and typical >= FAR_OFF * shape.tuned_tokens:
            self._learn(shape, buffer, typical)

    @passing_signals()
    def _learn(self, shape: _Shape, buffer: Any, num_tokens: int) -> None:
        """Find a shape's settings. Collective over its expert-parallel group, and over no other rank."""
        shape.serves, shape.reviews = False, None
        try:
            if is_capturing(shape.call.device) or not isinstance(getattr(buffer, "group", None), dist.ProcessGroup):
                raise InputError("it is first used in a CUDA graph's capture, or on no torch process group")
            if shape.call.topk_idx is None and shape.call.routing_map is None:
                raise InputError("it dispatches without topk_idx, so its routing cannot be seen")
            self._run_session(shape, buffer, num_tokens)
        except BaseException as error:  # the channel has told the other ranks, so all go on alike
            shape.selector.fix(None, None)
            stops = isinstance(error, OutOfStep) or self._config.deepep.on_failure == "raise"
            if stops or not isinstance(error, Exception):
                raise
            self.passed_over(self.patch.info(buffer, shape.call.hidden), error, prepared=False)

    def _run_session(self, shape: _Shape, buffer: Any, num_tokens: int) -> None:
        call, (dispatch, combine) = shape.call, (shape.own["dispatch"], shape.own["combine"])
        own = Pair(dispatch, combine) if dispatch and combine else None
        stated, ranks = self._config.deepep, dist.get_process_group_ranks(buffer.group)
        with open_channel(members=ranks) as channel, unseen():
            config, limit_s = self._config, timeout_s(buffer.group, call.device)
            if server := calling_server() or (Server() if stated.mode == "inference" else None):
                config, num_tokens = _for_server(config, server, call)
                late = sum(one.selector.forwards for one in self._shapes[buffer].values()) > _SERVER_START
                limit_s = 0 if late else min(limit_s, server.timeout_s)
            dummy = all(channel.all_gather(_is_dummy(call)))
            waits = dummy and stated.autotune and not (server or stated.num_tokens)
            if waits and shape.selector.forwards + 1 < _MOST_WARMUP:
                shape.tuned_tokens, shape.reviews = 0, channel.orders(ranks)
                shape.tokens.clear()
                return
            config, group = agree_on_shape(channel, config, self.patch, buffer, call, own, num_tokens)
            group = dataclasses.replace(group, routing=None) if dummy or server else group
            work, peers = group.target.workload, SharedTunes(limit_s)
            self._on_the_store.callback(peers.notices.withdraw)
            session = Session(group, config, peers=peers)
            kind = f"{dataclasses.replace(work, num_tokens=0)} {group.target.baseline}"
            if speaks := channel.leads and peers.notices.is_first(kind):
                _describe(session)
            result = self._decide(session, buffer, call)
            tuned = session.for_steps(result)
            if len(set(channel.all_gather(digest_of([result.pair, result.untried])))) > 1:
                raise InputError("the ranks of one group came to different winners")
            trains = work.mode == "training"
            if tuned and trains and tuned.finalists[1:]:
                self.patch.prepare_turns(buffer, [tuned.untried[home_of(tuned)], *tuned.untried[1:]])
            if peers.claimed or (speaks and (result.source == "cache" or not result.tuning)):
                session.announce(result, tuned if trains else None)
            if peers.claimed and session.cache and result.source == "default":
                offer_config(config, group, session.cache)
            channel.barrier()  # or a rank that fails last would be alone on the framework's settings
        shape.tuned_tokens, shape.serves, shape.in_server = work.num_tokens, not (trains or server), bool(server)
        shape.reviews = session.orders() if trains and not stated.num_tokens else None
        shape.theirs = result.reference.pair if result.reference and result.baseline_source != "config" else None
        if trains:
            shape.selector.fix(result, result.pair if result.overrides_framework else None)
            STATE.guard(shape.selector, session, tuned)
            return
        result = with_choice(tuned, home_of(tuned), None) if tuned else result  # a server has no steps to show a gain
        shape.selector.fix(result, result.pair if result.overrides_framework else None)
        for warning in starved_gemms(result) if server and server.may_overlap and session.cache else ():
            logger.warning("%s", warning)

    def _decide(self, session: Session, buffer: Any, call: Dispatch) -> Result:
        """Take the cache, another group's tune or children, and raise InputError unless the buffer has room."""
        target, admit = session.group.target, functools.partial(self.patch.check_room, buffer, call.hidden)
        result = (found := session.untouched() or session.find(self._known)) or session.tune()
        for pair in (pairs := session.new_pairs(result, guarded=True)):
            admit(pair)
        if not found:
            return result
        lent = cast(type[DeepEPBackend], target.transport.backend).borrow(target, buffer, call.device)
        return session.check(result, pairs, lent)

    @own_imports()
    def room_for(self, info: BufferInfo) -> list[Pair]:
        return room_for(self._config, info, self._release, device_of(None)) if info.hidden else []

    def reserved(self, info: BufferInfo, more_bytes: int) -> None:
        if more_bytes > 0 and (not dist.is_initialized() or dist.get_rank() == 0):
            logger.info(
                "room for the candidates costs %s MB more buffer on each GPU. [deepep.search] max_buffer_mb limits it",
                f"{more_bytes / MB:,.0f}",
            )

    def passed_over(self, info: BufferInfo, error: Exception, prepared: bool) -> None:
        if info.rank == 0:
            self._warn_once(f"the framework keeps its own settings at hidden size {info.hidden}: {error}")


def _is_dummy(call: Dispatch) -> bool:
    """Tell whether nearly all of a call's tokens take the same experts, as those of a made-up input do."""
    if call.routing_map is not None:
        chosen = call.routing_map.detach().cpu().numpy()
    else:
        chosen = np.sort(cast(torch.Tensor, call.topk_idx).detach().cpu().numpy())
    return call.top_k < call.num_experts and (chosen == chosen[-1:]).all(1).sum().item() >= 0.9 * len(chosen)


def _for_server(config: Config, server: Server, call: Dispatch) -> tuple[Config, int]:
    """Return a server's config and prefill size. SMs that no compute is waiting for go to the fastest transfer."""
    search = config.deepep.search
    if not server.may_overlap and "objective" not in search.model_fields_set:
        search = search.model_copy(update={"objective": "transfer"})
    guess = call.num_tokens if call.num_tokens >= _LEAST_PREFILL else _USUAL_PREFILL
    return config.with_deepep(mode="inference", search=search), server.prefill_tokens or guess


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide tensor ops from checkpointing and other modes, for which a pass must equal its recomputation."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _describe(session: Session) -> None:
    work, target = session.group.target.workload, session.group.target
    assert target.baseline is not None
    logger.info(
        "%s, %d ranks x %d tokens, hidden %d, top-%d of %d. The job's own setting is %d SMs",
        *(target.transport.title, work.num_ranks, work.num_tokens, work.hidden, work.top_k, work.num_experts),
        target.baseline.num_sms,
    )


def watch(installed: Installed, config: Config, warn_unused: bool, known: Result | None = None) -> list[Patch]:
    """Return a patch, not yet installed, for each transport of an imported DeepEP that the config has work for."""
    watchers = []
    for transport in TRANSPORTS.values() if config.deepep.autotune or states_baseline(config) else ():
        if transport.releases and transport.patch.buffer_class(installed):
            watchers.append(watcher := Watcher(config, installed, known))
            watcher.patch = transport.patch(transport, installed, watcher)

    def report() -> None:
        if not IN_USE and watchers[0].patch.in_force and not is_launcher():
            logger.warning("nothing was tuned in this process, as it made no normal-mode DeepEP dispatch")

    if watchers and warn_unused:
        atexit.register(report)
    return [watcher.patch for watcher in watchers]
