"""Replacing methods of deep_ep's buffer classes, so that another framework's calls use a policy's settings."""

import contextlib
import functools
import importlib
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch

from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import NVLINK_DOMAIN, Options, Transport
from epautotune.transports.installed import Installed
from epautotune.transports.protocol import DeepEPBackend
from epautotune.transports.registry import TRANSPORTS
from epautotune.transports.unpatched import ORIGINAL

_SETTINGS = "_epautotune_settings"  # on a handle: its later calls' arguments by op, empty for the framework's own

Call = dict[str, Any]  # a method's arguments by name, however the caller passed them
Arguments = dict[Op, Call]


class BufferInfo(NamedTuple):
    """What is known of a framework's buffer. Before its first call that may be the rank count alone."""

    transport: Transport
    num_ranks: int
    num_nodes: int = 1
    hidden: int = 0
    rank: int = 0
    options: Options = {}  # noqa: RUF012  # those that are known


class Dispatch(NamedTuple):
    """What a framework's fresh dispatch sends. The first four fields are its shape."""

    hidden: int
    num_experts: int
    top_k: int
    fp8: bool
    num_tokens: int
    capacity: int  # the most tokens that the buffer takes, or 0 for any number
    device: torch.device
    topk_idx: torch.Tensor | None
    routing_map: torch.Tensor | None = None  # [tokens, experts], in place of `topk_idx`. Then `top_k` is not known

    @classmethod
    def of(cls, call: Call, num_experts: int, capacity: int = 0) -> "Dispatch":
        x, topk_idx = call["x"], call.get("topk_idx")
        rows, top_k = x[0] if isinstance(x, tuple) else x, 1 if topk_idx is None else topk_idx.shape[1]
        return cls(rows.shape[1], num_experts, top_k, rows is not x, rows.shape[0], capacity, rows.device, topk_idx)


class PatchPolicy:
    """Decides for a patch. All ranks of a group must get the same answers. This one leaves all to the framework."""

    watches = False  # it reads the framework's own settings, which must then stay in view

    def before_call(self, patch: "Patch", op: Op, buffer: Any, call: Call) -> None:
        """Look at a normal-mode call, as the framework has made it."""

    def settings(self, info: BufferInfo) -> Pair | None:
        """Return the pair for a fresh dispatch, or None for the framework's own. Asked often, also between calls."""
        return None

    def room_for(self, info: BufferInfo) -> Sequence[Pair]:
        """Return every pair that a new buffer must have the bytes and queue pairs for."""
        return ()

    def reserved(self, info: BufferInfo, more_bytes: int) -> None:
        """Note how much larger that makes a buffer than the framework asked for."""

    def before_build(self, info: BufferInfo) -> None:
        """Prepare for a new buffer, which may be another transport's, or refuse it with InputError."""

    def before_low_latency(self) -> None:
        """Note a new low-latency Buffer, whose calls are left alone."""

    def give_up_backend(self) -> DeepEPBackend | None:
        """Return the back end that this process has of its own, if any. The patch hands its buffer over or frees it."""
        return None

    def admit(self, info: BufferInfo, pair: Pair) -> None:
        """Raise InputError if the pair cannot run there."""

    def took_effect(self, info: BufferInfo, own_sms: int) -> None:
        """Note a buffer's first call on a pair. `own_sms` is what the framework would have used, or 0 if unseen."""

    def passed_over(self, info: BufferInfo, error: InputError, prepared: bool) -> None:
        """Report or raise a misfit, once for a buffer and a pair. `prepared` says that the patch sized the buffer."""


def replaced(kind: type, name: str, function: Callable[..., Any], static: bool = False) -> Any:
    functools.update_wrapper(function, getattr(kind, name))
    setattr(function, ORIGINAL, inspect.getattr_static(kind, name))
    return mock.patch.object(kind, name, staticmethod(function) if static else function)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def in_backward() -> bool:
    """Tell whether autograd is running this call, for a gradient or a recomputation."""
    return torch._C._current_graph_task_id() != -1


def parameters(method: Callable[..., Any]) -> list[str]:
    return inspect.getfullargspec(inspect.unwrap(method)).args[1:]


def intercepted(kind: type, name: str, around: Callable[[Any, Call, Callable[[], Any]], Any]) -> Any:
    """Return a context in which `around(buffer, call, proceed)` stands in for the method."""
    original = getattr(kind, name)
    names = parameters(original)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False), **kwargs)  # cheaper than binding a signature each time
        return around(self, call, lambda: original(self, *args[len(names) :], **call))

    return replaced(kind, name, method)


class Patch(ABC):
    """Gives the policy's settings to every fresh dispatch, and to each later call the settings of its handle.

    `hidden` sizes a buffer whose builder does not tell the row width. Here as everywhere, a width of 0 is unknown.
    """

    negotiable: ClassVar[tuple[str, ...]]  # the arguments that `adoption_problem` judges or `adopted` sets
    rows: ClassVar[str] = "x"  # the calls' argument that has the tokens

    def __init__(self, transport: Transport, installed: Installed, policy: PatchPolicy, hidden: int = 0) -> None:
        self.transport, self.installed, self.policy, self.hidden = transport, installed, policy, hidden
        self.kind = self.buffer_class(installed)
        self.arguments = functools.cache(lambda pair: {setting.op: self.keywords(setting) for setting in pair})
        self.built: weakref.WeakKeyDictionary[Any, Sequence[Pair]] = weakref.WeakKeyDictionary()
        self._by_sms: weakref.WeakKeyDictionary[Any, dict[int, Arguments]] = weakref.WeakKeyDictionary()
        self._verdicts: weakref.WeakKeyDictionary[Any, dict[Pair, dict[int, bool]]] = weakref.WeakKeyDictionary()
        self._open, self.in_force = contextlib.ExitStack(), False

    def install(self, calls: bool = True) -> None:
        """Patch deep_ep. Without `calls` only the constructors are, so that they can adopt a buffer."""
        self.in_force = True
        self._open.callback(mend_imports(self.installed))
        for replacement in self.replacements() if calls else self._constructors():
            self._open.enter_context(replacement)

    def remove(self) -> None:
        self.in_force = False
        self._open.close()
        for buffer in self._by_sms:
            self.keep_after_removal(buffer)

    def keep_after_removal(self, buffer: Any) -> None:
        """Leave on a buffer what its handles need once the class is restored."""
        for op in OPS:
            setattr(buffer, op, _keeping_handles(buffer, op))

    def replacements(self) -> Iterator[Any]:
        for op in OPS:
            yield intercepted(self.kind, op, functools.partial(self._call, op))
        yield from self._constructors()

    def _constructors(self) -> Iterator[Any]:
        for transport in TRANSPORTS.values():
            if transport.releases and (kind := transport.patch.buffer_class(self.installed)):
                yield intercepted(kind, "__init__", functools.partial(self._build, transport))

    def _build(self, transport: Transport, buffer: Any, call: Call, proceed: Callable[[], None]) -> None:
        num_ranks = call["comm"].Get_size() if (group := call.get("group")) is None else group.size()
        info = BufferInfo(transport, num_ranks, hidden=call.get("hidden", 0))
        pairs: Sequence[Pair] = ()
        if low_latency := call.get("low_latency_mode"):
            self.policy.before_low_latency()
            self.spare_low_latency(call, num_ranks)
        else:
            self.policy.before_build(info)
        # On one node a low-latency Buffer can stand beside another.
        own = None if low_latency and num_ranks <= NVLINK_DOMAIN else self.policy.give_up_backend()
        if not low_latency and transport == self.transport and self.can_grow(num_ranks, own and own.buffer):
            pairs = self.policy.room_for(info._replace(hidden=self.width(info), options=self.asked_options(call)))
        adopted = own is not None and self._adopt(own, transport, buffer, call, pairs)
        if pairs:
            if not adopted:
                self.provide(buffer, call, num_ranks, pairs)
            self.built[buffer] = pairs
        if not adopted:
            proceed()

    def _adopt(self, own: DeepEPBackend, transport: Transport, buffer: Any, call: Call, pairs: Sequence[Pair]) -> bool:
        """Give `buffer` what `own` has built, or else free that. Decided from values that all ranks share."""
        if own.buffer is None:
            return False
        declared = inspect.signature(self.kind.__init__).parameters.values()
        defaults = {item.name: item.default for item in declared if item.default is not item.empty}
        asked, built = defaults | call, defaults | own.options
        free = {"group", "explicitly_destroy", *self.negotiable}
        if not transport == self.transport == own.target.transport:
            obstacle: str | None = f"it builds {transport.buffer_title}"
        elif other := [name for name in asked if name not in free and asked[name] != built.get(name)]:
            obstacle = f"it sets {', '.join(other)}"
        else:
            obstacle = self.adoption_problem(own, asked, pairs)
        if obstacle is None:
            own.hand_over(buffer, asked["group"], asked["explicitly_destroy"])
            self.adopted(buffer, asked, pairs)
            return True
        if own.target.num_nodes > 1 and own.group and own.group.rank() == 0:
            logger.warning(
                "the framework cannot take over epautotune's buffer, as %s. So that one is destroyed and another "
                "built, which can hang across nodes. To build only one, run `epautotune tune` beforehand and start "
                "the job with `epautotune run --result FILE`, with no setup() or [deepep] table in it",
                obstacle,
            )
        own.close()
        return False

    def _call(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if not getattr(buffer, "low_latency_mode", False):
            self.policy.before_call(self, op, buffer, call)
        if (handle := call.get("handle")) is None:
            pair = self.choose(buffer, call)
            arguments = self.arguments(pair) if pair else None
        elif (arguments := getattr(_bearer(handle), _SETTINGS, None)) is None:
            # A copied or deferred handle tells only its SM count.
            arguments = self._by_sms.get(buffer, {}).get(self.handle_sms(handle))
        if arguments:
            call.update(arguments[op])
        elif not self.policy.watches:  # which has hidden nothing from the framework
            self.leave(op, buffer, call, 0 if handle is None else self.handle_sms(handle))
        outputs = proceed()
        if handle is None and isinstance(outputs, tuple):  # a deferred dispatch returns an event alone
            setattr(_bearer(outputs[-2]), _SETTINGS, arguments or {})
        return outputs

    def row_width(self, call: Call) -> int:
        rows = call[self.rows]
        return int((rows[0] if isinstance(rows, tuple) else rows).shape[-1])

    def choose(self, buffer: Any, call: Call) -> Pair | None:
        """Return the pair that a fresh dispatch gets, and note that it did."""
        info = self.info(buffer, self.row_width(call))
        if (pair := self.current(buffer, info)) is None:
            return None
        if (by_sms := self._by_sms.get(buffer)) is None:
            by_sms = self._by_sms[buffer] = {}
            self.policy.took_effect(info, self.own_sms(buffer, call))
        by_sms[pair.num_sms] = self.arguments(pair)
        return pair

    def current(self, buffer: Any, info: BufferInfo) -> Pair | None:
        """Return the policy's pair if it fits, as decided once for a row width from values that all ranks share."""
        if getattr(buffer, "low_latency_mode", False) or (pair := self.policy.settings(info)) is None:
            return None
        verdicts = self._verdicts.setdefault(buffer, {}).setdefault(pair, {})
        if info.hidden not in verdicts:
            try:
                self.policy.admit(info, pair)
                self.check_room(buffer, info.hidden, pair)
                verdicts[info.hidden] = True
            except InputError as error:
                if all(verdicts.values()):
                    self.policy.passed_over(info, error, buffer in self.built)
                verdicts[info.hidden] = False
        return pair if all(verdicts.values()) else None

    def width(self, info: BufferInfo) -> int:
        """Return the row width that a new buffer must serve."""
        return info.hidden

    def asked_options(self, call: Call) -> Options:
        """Return the options that a constructor's arguments give a buffer, as `info` will tell them."""
        return {}

    def can_grow(self, num_ranks: int, leaving: Any = None) -> bool:
        """Tell whether a new buffer is to get room for the policy's pairs. The buffer `leaving` makes way for it."""
        return True

    def prepare_turns(self, buffer: Any, pairs: Sequence[Pair]) -> None:  # noqa: B027
        """Grow a live buffer, where it can, so that it need not while the pairs take turns. Collective."""

    def spare_low_latency(self, call: Call, num_ranks: int) -> None:  # noqa: B027
        """Undo whatever the patch did to the arguments of a low-latency Buffer."""

    @staticmethod
    @abstractmethod
    def buffer_class(installed: Installed) -> Any:
        """Return the class that this patch is for, or None if the installation lacks it."""

    @abstractmethod
    def dispatch_of(self, buffer: Any, call: Call) -> Dispatch: ...

    @abstractmethod
    def own_settings(self, op: Op, buffer: Any, call: Call) -> dict[Op, Setting | None]:
        """Return what a call tells of the framework's own settings, with None for those that cannot be read."""

    @abstractmethod
    def default(self, buffer: Any, call: Dispatch) -> Pair | None:
        """Return what DeepEP runs when it is told nothing, if it has anything for this group."""

    @abstractmethod
    def room(self, buffer: Any) -> BufferSize:
        """Return the size of the largest settings that the buffer can take."""

    def keywords(self, setting: Setting) -> Call:
        """Return the arguments that make a call use a setting, where calls take any."""
        return {}

    def provide(self, buffer: Any, call: Call, num_ranks: int, pairs: Sequence[Pair]) -> None:  # noqa: B027
        """Raise the constructor's arguments to what the pairs need."""

    @abstractmethod
    def adoption_problem(self, own: DeepEPBackend, asked: Call, pairs: Sequence[Pair]) -> str | None:
        """Say why the group or the size of `own`'s buffer will not do for a constructor's arguments and the pairs."""

    def adopted(self, buffer: Any, asked: Call, pairs: Sequence[Pair]) -> None:  # noqa: B027
        """Set what the constructor and `provide` would have left on the buffer."""

    @abstractmethod
    def own_sms(self, buffer: Any, call: Call) -> int:
        """Return the SM count that the framework gives a fresh dispatch, or 0 if that cannot be seen."""

    @abstractmethod
    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        """Raise InputError if the buffer lacks bytes or queue pairs for the pair."""

    def leave(self, op: Op, buffer: Any, call: Call, handle_sms: int) -> None:  # noqa: B027
        """Give a call the framework's own settings. `handle_sms` is 0 for a fresh dispatch."""

    def handle_sms(self, handle: Any) -> int:
        """Return the SM count that a handle's calls must be given, or 0 if they need none."""
        return 0

    @abstractmethod
    def info(self, buffer: Any, hidden: int) -> BufferInfo: ...


def _bearer(handle: Any) -> Any:
    """Return the part of a handle that takes an attribute. A tuple does not, but its tensors do."""
    return handle[1] if isinstance(handle, tuple | list) else handle


def _keeping_handles(buffer: Any, op: Op) -> Callable[..., Any]:
    """Return what stays on a buffer once the class is restored, since a handle may still await its backward pass."""
    # Weak, as a cycle would leave the buffer's collective destructor to the garbage collector.
    reference, names = weakref.ref(buffer), parameters(getattr(type(buffer), op))

    def method(*args: Any, **kwargs: Any) -> Any:
        call, this = dict(zip(names, args, strict=False), **kwargs), reference()
        if arguments := getattr(_bearer(call.get("handle")), _SETTINGS, None):
            call.update(arguments[op])
        return getattr(type(this), op)(this, *args[len(names) :], **call)

    return method


def mend_imports(installed: Installed) -> Callable[[], object]:
    """Put back `deep_ep.utils.EventOverlap`, whose loss frameworks take for a missing DeepEP. Return the undo."""
    with contextlib.suppress(ImportError):
        utils: Any = importlib.import_module(f"{installed.module.__name__}.utils")
        if not hasattr(utils, "EventOverlap"):
            utils.EventOverlap = installed.module.EventOverlap
            return lambda: delattr(utils, "EventOverlap")
    return lambda: None
