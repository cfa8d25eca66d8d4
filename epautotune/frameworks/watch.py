"""The policy behind the switch: it watches a framework's calls, and gives each shape the settings learnt for it."""

import atexit
import statistics
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from epautotune.cluster.channel import OutOfStep, Relayed, open_channel
from epautotune.cluster.hardware import device_of
from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.frameworks.apply import OwnSettings, apply
from epautotune.frameworks.learning import learn
from epautotune.frameworks.passes import OpenPasses
from epautotune.frameworks.room import room_for
from epautotune.frameworks.shape import states_baseline
from epautotune.frameworks.switch import UNTUNED_IN_USE, is_launcher
from epautotune.log import ensure_visible, logger
from epautotune.results.export import starved_gemms
from epautotune.results.format import load_result
from epautotune.space.settings import Op, Pair, Setting
from epautotune.state import STATE
from epautotune.steps.stepper import Stepper, pair_for_framework
from epautotune.transports.installed import Installed, find_deep_ep
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, in_backward, is_capturing
from epautotune.transports.registry import TRANSPORTS
from epautotune.tuning.sharing import FAR_OFF

_REVIEWS = (4, 16, 64, 256, 1024)  # forward dispatches after which the ranks compare their token counts with the tuned
_MOST_LOOKS = 1024  # for the end of a step, while new settings wait


@dataclass
class _Shape:
    """One kind of layer on one buffer. It changes only by counts of calls, which are equal throughout a group."""

    call: Dispatch  # the latest forward one
    pair: Pair | None = None  # None: the framework's own
    waiting: list[Pair | None] = field(default_factory=list)  # new settings, until no recomputation is due
    own: dict[Op, Setting | None] = field(default_factory=dict)
    tuned_tokens: int = 0  # 0 until something is learnt
    tokens: list[int] = field(default_factory=list)
    looks: int = 0
    combined: bool = False
    serves: bool = False
    stepper: Stepper | None = None  # while its settings follow a comparison in steps


class Watcher(OwnSettings):
    """The policy for one transport."""

    patch: Patch
    watches = True

    def __init__(self, config: Config, installed: Installed) -> None:
        self._config, self._release = config, installed.release
        self._shapes: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Shape]] = weakref.WeakKeyDictionary()
        self._last: _Shape | None = None
        self.passes = OpenPasses()
        self._stepped: tuple[int, ...] | None = None  # the shape and ranks of the first comparison in steps
        self._stepping: weakref.WeakSet[Any] = weakref.WeakSet()  # the buffers of that shape
        self._warned: set[str] = set()
        self.used = False

    def settings(self, info: BufferInfo) -> Pair | None:
        return self._last.pair if self._last else None

    def before_call(self, patch: Patch, op: Op, buffer: Any, call: Call) -> None:
        if call.get("handle") is None:
            self._fresh_dispatch(buffer, call)
        elif op == "dispatch":
            self.passes.backward()
            if (stepper := STATE.stepper) and stepper.active and buffer in self._stepping:
                stepper.before_backward()
        elif (shape := self._last) and not shape.combined and patch.row_width(call) == shape.call.hidden:
            _eagerly(self._first_combine)(shape, buffer, call)

    def _fresh_dispatch(self, buffer: Any, call: Call) -> None:
        try:
            seen = self.patch.dispatch_of(buffer, call)
        except (KeyError, AttributeError, IndexError):  # DeepEP says best what is wrong with the call
            self._last = None
            return
        shapes, key = self._shapes.setdefault(buffer, {}), seen[:4]
        if (shape := shapes.get(key)) is None:
            shape = shapes[key] = _Shape(seen)
            _eagerly(self._meet)(shape, buffer, call)
        self._last = shape
        if not in_backward():  # or else it is a recomputation
            self._forward(shape, buffer, seen)
        elif shape.stepper:
            shape.stepper.before_backward()

    def _meet(self, shape: _Shape, buffer: Any, call: Call) -> None:
        """Decide at a shape's first dispatch, when nothing of it is in flight, unless combine's setting is unknown."""
        self.used = True
        shape.own = self.patch.own_settings("dispatch", buffer, call)
        if "combine" in shape.own:
            self._learn(shape, buffer, shape.call.num_tokens)
            shape.pair = shape.waiting.pop() if shape.waiting else None

    def _first_combine(self, shape: _Shape, buffer: Any, call: Call) -> None:
        shape.combined = True
        if (own := shape.own | self.patch.own_settings("combine", buffer, call)) != shape.own:
            shape.own = own
            self._learn(shape, buffer, shape.call.num_tokens)

    def _forward(self, shape: _Shape, buffer: Any, seen: Dispatch) -> None:
        shape.call = seen
        if len(shape.tokens) < _REVIEWS[-1]:
            shape.tokens.append(seen.num_tokens)
            if len(shape.tokens) in _REVIEWS and shape.tuned_tokens and not self._config.deepep.num_tokens:
                _eagerly(self._review)(shape, buffer)
        if shape.serves and self._trains_after_all():
            shape.serves = False
            _eagerly(self._learn)(shape, buffer, seen.num_tokens)
        if shape.waiting and shape.looks < _MOST_LOOKS and self.passes.step_may_have_ended:
            shape.looks += 1
            _eagerly(self.passes.look_for_step)(buffer.group)
        if shape.waiting and (shape.serves or self.passes.none_due) and not is_capturing(seen.device):
            shape.pair, shape.waiting = shape.waiting[-1], []
            self.passes.stop_looking()
        if shape.stepper:
            _eagerly(self._follow)(shape, shape.stepper)
        self.passes.forward()

    def _trains_after_all(self) -> bool:
        """Tell whether a shape that was met under inference_mode, as in a first validation, is now trained."""
        stated = "mode" in self._config.deepep.model_fields_set
        return self.passes.differentiated and not stated and not torch.is_inference_mode_enabled()

    def _follow(self, shape: _Shape, stepper: Stepper) -> None:
        if stepper is not STATE.stepper:  # it was given up in mid-step
            shape.stepper, shape.waiting = None, [pair_for_framework(stepper.pair, stepper.tuned)]
            return
        before = stepper.orders
        if stepper.active:
            stepper.before_forward(shape.call.num_tokens)
        if stepper.orders != before:
            self.passes.forget()
            self.passes.stop_looking()
            shape.waiting = []
        if not shape.waiting:
            shape.pair = pair_for_framework(stepper.pair, stepper.tuned)
            shape.stepper = stepper if stepper.active else None

    def _review(self, shape: _Shape, buffer: Any) -> None:
        """Learn once more if the first call was not typical, as a short warm-up pass is not."""
        if is_capturing(shape.call.device):
            return
        try:
            with open_channel(members=dist.get_process_group_ranks(buffer.group)) as channel:
                typical = max(channel.all_gather(statistics.median_high(shape.tokens[len(shape.tokens) // 2 :])))
        except Relayed:  # training does not need the store
            shape.tuned_tokens = 0
            return
        if typical >= FAR_OFF * shape.tuned_tokens:
            self._learn(shape, buffer, typical)

    def _learn(self, shape: _Shape, buffer: Any, num_tokens: int) -> None:
        dispatch, combine = shape.own["dispatch"], shape.own["combine"]
        own, earlier = Pair(dispatch, combine) if dispatch and combine else None, STATE.stepper
        try:
            if is_capturing(shape.call.device) or not isinstance(getattr(buffer, "group", None), dist.ProcessGroup):
                raise InputError("it is first used in a CUDA graph's capture, or on no torch process group")
            if shape.call.topk_idx is None and shape.call.routing_map is None:
                raise InputError("it dispatches without topk_idx, so its routing cannot be seen")
            kind = (*shape.call[:4], *dist.get_process_group_ranks(buffer.group))  # another group has another lead
            steps = self._stepped in (None, kind)
            learnt = learn(self._config, self.patch, buffer, shape.call, own, num_tokens, steps)
        except Exception as error:  # the channel has told the other ranks, so all go on alike
            if isinstance(error, OutOfStep) or self._config.deepep.on_failure == "raise":
                raise
            if STATE.stepper is shape.stepper or STATE.stepper is not earlier:
                STATE.end_steps()
            shape.tuned_tokens, shape.stepper = 0, None
            shape.waiting.append(None)
            self.passed_over(self.patch.info(buffer, shape.call.hidden), error, prepared=False)
            return
        work = learnt.group.target.workload
        shape.tuned_tokens, shape.serves = work.num_tokens, work.mode == "inference"
        for warning in starved_gemms(learnt.result) if shape.serves and learnt.cache else ():
            logger.warning("%s", warning)
        shape.stepper = learnt.stepper
        if learnt.stepper:
            self._stepped = kind
            self._stepping.add(buffer)
        shape.waiting.append(learnt.result.pair if learnt.result.overrides_framework else None)
        STATE.learnt = STATE.learnt if STATE.learnt and shape is not self._first else learnt.result

    @property
    def _first(self) -> _Shape | None:
        return next((shape for shapes in self._shapes.values() for shape in shapes.values()), None)

    def room_for(self, info: BufferInfo) -> list[Pair]:
        return room_for(self._config, info, self._release, device_of(None)) if info.hidden else []

    def reserved(self, info: BufferInfo, more_bytes: int) -> None:
        if more_bytes > 0 and (not dist.is_initialized() or dist.get_rank() == 0):
            logger.info(
                "room for the candidates costs %s MB more buffer on each GPU. [deepep.search] max_buffer_mb limits it",
                f"{more_bytes / MB:,.0f}",
            )

    def passed_over(self, info: BufferInfo, error: Exception, prepared: bool) -> None:
        self.used = True
        text = f"the framework keeps its own settings at hidden size {info.hidden}: {error}"
        if info.rank == 0 and text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)


def _eagerly(function: Callable[..., None]) -> Callable[..., None]:
    """Keep torch.compile from tracing a rare path. Importing it just for that would take seconds."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def watch(module: ModuleType, config: Config, warn_unused: bool) -> list[Callable[[], object]]:
    """Take over an imported DeepEP as the config says, and return what undoes that."""
    ensure_visible()
    installed, undo, watchers = Installed(module), list[Callable[[], object]](), []
    if config.deepep.result:
        mine = find_deep_ep(load_result(config.deepep.result).backend).module is module
        return [apply(config.deepep.result, warn_unused=warn_unused).undo] if mine else []
    for transport in TRANSPORTS.values() if config.deepep.autotune or states_baseline(config) else ():
        if transport.releases and transport.patch.buffer_class(installed):
            watchers.append(watcher := Watcher(config, installed))
            watcher.patch = transport.patch(transport, installed, watcher)
            watcher.patch.install()
            undo += [watcher.patch.remove, watcher.passes.stop_looking]

    def report() -> None:
        if UNTUNED_IN_USE:
            return
        if not any(watcher.used for watcher in watchers) and watchers[0].patch.in_force and not is_launcher():
            logger.warning("nothing was tuned in this process, as it made no normal-mode DeepEP dispatch")

    if watchers and warn_unused:
        atexit.register(report)
    return undo
