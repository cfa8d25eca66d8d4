"""Wrapping the methods of deep_ep's buffer classes, so that another framework's calls use a policy's settings."""

import contextlib
import functools
import importlib
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from epautotune.errors import InputError
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import NVLINK_DOMAIN, Options, Transport
from epautotune.transports.installed import Function, Installed, pristine, wrapped
from epautotune.transports.protocol import DeepEPBackend
from epautotune.transports.registry import TRANSPORTS

_SETTINGS = "_epautotune_settings"  # on a handle: its later calls' arguments by op, empty for the framework's own
_BOUNDS = ("num_worst_tokens", "num_permuted_tokens", "num_dispatched_tokens", "non_blocking")

Call = dict[str, Any]  # a method's arguments by name, however the caller passed them
Arguments = dict[Op, Call]
_Choice = tuple[Pair, Arguments]
Around = Callable[[Any, Call, Callable[[], Any]], Any]  # takes the buffer, the call, and what makes the call


class BufferInfo(NamedTuple):
    """What is known of a framework's buffer. Before its first call that may be the rank count alone."""

    transport: Transport
    num_ranks: int
    num_nodes: int = 1
    hidden: int = 0
    rank: int = 0
    options: Options = {}  # noqa: RUF012  # those that are known
    calls: dict[str, int] = {}  # noqa: RUF012  # as a `Target` has them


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
        return cls(
            (shape := rows.shape)[1], num_experts, top_k, rows is not x, shape[0], capacity, rows.device, topk_idx
        )


class PatchPolicy:
    """Decides for a patch. All ranks of a group must get the same answers. This one leaves all to the framework."""

    def before_call(self, patch: "Patch", op: Op, buffer: Any, call: Call) -> None:
        """Look at a normal-mode call, as the framework has made it."""

    def make(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        """Make a call, which has its settings by now."""
        return proceed()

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

    def agree_on_sizes(self, buffer: Any, call: Call) -> None:
        """Change the constructor's final arguments, where the ranks would differ in them."""

    def before_low_latency(self) -> None:
        """Note a new low-latency Buffer, whose calls are left alone."""

    def give_up_backend(self) -> DeepEPBackend | None:
        """Return the back end that this process has of its own, if any. The patch closes it."""
        return None

    def admit(self, info: BufferInfo, pair: Pair) -> None:
        """Raise InputError if the pair cannot run there."""

    def took_effect(self, info: BufferInfo) -> None:
        """Note a buffer's first call on a pair."""

    def passed_over(self, info: BufferInfo, error: InputError, prepared: bool) -> None:
        """Report or raise a misfit, once for a buffer and a pair. `prepared` says that the patch sized the buffer."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def in_backward() -> bool:
    """Tell whether autograd is running this call, for a gradient or a recomputation."""
    return torch._C._current_graph_task_id() != -1


def by_name(kind: type, name: str, around: Around) -> Function:
    """Adapt `around` to `wrapped`. The names are those of DeepEP's source, as a wrapper's signature may hide them."""
    parameters = list(inspect.signature(getattr(pristine(kind), name)).parameters.values())[1:]
    names = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]

    def method(function: Function, buffer: Any, /, *args: Any, **call: Any) -> Any:
        call.update(zip(names, args))  # noqa: B905  # cheaper than binding a signature, and `strict` costs as much

        def proceed() -> Any:
            # What came by position goes on by position, where a wrapper beneath may look for it.
            rest = call.copy()
            return function(buffer, *map(rest.pop, names[: len(args)]), *args[len(names) :], **rest)

        return around(buffer, call, proceed)

    return method


def untraced(owner: type, name: str, around: Function) -> contextlib.AbstractContextManager[Function]:
    """Wrap a method so that torch.compile breaks its graph there, as it must at DeepEP's extension anyway."""
    return wrapped(owner, name, around, torch._disable_dynamo)  # which imports the compiler only at the first call


def intercepted(kind: type, name: str, around: Around) -> contextlib.AbstractContextManager[Function]:
    """Return a context in which `around(buffer, call, proceed)` stands in for a method of a buffer class."""
    return untraced(kind, name, by_name(kind, name, around))


@dataclass
class Served:
    """What a patch remembers of a buffer."""

    infos: dict[int, BufferInfo] = field(default_factory=dict)  # by row width
    verdicts: dict[Pair, dict[int, bool]] = field(default_factory=dict)  # whether a pair fits, by row width
    by_sms: dict[int, Arguments] = field(default_factory=dict)  # of the pairs that it has run
    last: tuple[Pair | None, int, _Choice | None] = None, 0, None  # what the latest pair and width came to


class Patch(ABC):
    """Gives the policy's settings to every fresh dispatch, and to each later call the settings of its handle.

    `hidden` sizes a buffer whose builder does not tell the row width. Here as everywhere, a width of 0 is unknown.
    """

    methods: ClassVar[dict[str, Op]] = {op: op for op in OPS}  # the calls, by name
    rows: ClassVar[str] = "x"  # the calls' argument that has the tokens
    glue_flag: ClassVar[str] = ""  # in which Megatron's and NeMo's code notes that its import worked

    def __init__(self, transport: Transport, installed: Installed, policy: PatchPolicy, hidden: int = 0) -> None:
        self.transport, self.installed, self.policy, self.hidden = transport, installed, policy, hidden
        self.kind = self.buffer_class(installed)
        self.arguments = functools.cache(lambda pair: {setting.op: self.keywords(setting) for setting in pair})
        self.built: weakref.WeakKeyDictionary[Any, Sequence[Pair]] = weakref.WeakKeyDictionary()
        self._served: weakref.WeakKeyDictionary[Any, Served] = weakref.WeakKeyDictionary()
        self._open = contextlib.ExitStack()

    @property
    def in_force(self) -> bool:
        return self in _IN_FORCE

    def install(self) -> None:
        _IN_FORCE.add(self)
        self._open.callback(mend_imports(self.installed))
        for wrapper in self.wrappers():
            self._open.enter_context(wrapper)

    def remove(self) -> None:
        """Unwrap the classes. A buffer that had our settings keeps what its handles need for their backward pass."""
        _IN_FORCE.discard(self)
        self._open.close()
        for buffer in (buffer for buffer, served in self._served.items() if served.by_sms):
            for name, op in self.methods.items():
                around = by_name(self.kind, name, functools.partial(self._call_after_removal, op))
                setattr(buffer, name, _bound_weakly(buffer, name, around))

    def wrappers(self) -> Iterator[contextlib.AbstractContextManager[Function]]:
        for name, op in self.methods.items():
            yield intercepted(self.kind, name, functools.partial(self._call, op))
        for transport in TRANSPORTS.values():
            if transport.releases and (kind := transport.patch.buffer_class(self.installed)):
                yield intercepted(kind, "__init__", functools.partial(self._build, transport))

    def _build(self, transport: Transport, buffer: Any, call: Call, proceed: Callable[[], None]) -> None:
        num_ranks = call["comm"].Get_size() if (group := call.get("group")) is None else group.size()
        info = BufferInfo(transport, num_ranks, hidden=call.get("hidden", 0))
        if low_latency := call.get("low_latency_mode"):
            self.policy.before_low_latency()
        else:
            self.policy.before_build(info)
        # On one node a low-latency Buffer can stand beside another.
        if not (low_latency and num_ranks <= NVLINK_DOMAIN) and (own := self.policy.give_up_backend()):
            own.close()
        if transport == self.transport and not low_latency:
            if pairs := self.provide(buffer, call, info):
                self.built[buffer] = pairs
            self.policy.agree_on_sizes(buffer, call)
        proceed()

    def _call(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if getattr(buffer, "low_latency_mode", False):
            return proceed()
        self.policy.before_call(self, op, buffer, call)
        if (handle := call.get("handle")) is not None:
            if (arguments := getattr(_bearer(handle), _SETTINGS, None)) is None:
                # A copied or deferred handle tells only its SM count.
                arguments = self.served(buffer).by_sms.get(self.handle_sms(handle))
            if arguments:
                call.update(arguments[op])
            return self.policy.make(op, buffer, call, proceed)
        if choice := self.choose(buffer, call):
            call.update(choice[1][op])
        outputs = self.policy.make(op, buffer, call, proceed)
        if isinstance(outputs, tuple):  # a deferred dispatch returns an event alone
            setattr(_bearer(outputs[-2]), _SETTINGS, choice[1] if choice else {})
        return outputs

    def _call_after_removal(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if any(patch.kind is self.kind for patch in _IN_FORCE):  # a later patch has taken over
            return proceed()
        return self.call_on_own_settings(op, buffer, call, proceed)

    def call_on_own_settings(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        """Make a call as the framework wants it, unless its handle was made on our settings."""
        if arguments := getattr(_bearer(call.get("handle")), _SETTINGS, None):
            call.update(arguments[op])
        return proceed()

    def rows_received(self, op: Op, call: Call, outputs: Any) -> int:
        """Count the rows that a fresh dispatch has delivered. 0 where they are padded to a bound, to spare a sync."""
        padded = call.get("do_cpu_sync") is False or any(map(call.get, _BOUNDS))
        if op != "dispatch" or padded or call.get("handle") is not None or not isinstance(outputs, tuple):
            return 0
        return len(outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0])

    def is_recorded(self, call: Call) -> bool:
        """Tell whether autograd may run a fresh dispatch backward. FP8 rows have no gradient, but their weights do."""
        weights = call.get("topk_weights", call.get("probs"))
        return getattr(call[self.rows], "requires_grad", False) or getattr(weights, "requires_grad", False)

    def row_width(self, call: Call) -> int:
        rows = call[self.rows]
        return int((rows[0] if isinstance(rows, tuple) else rows).shape[-1])

    def served(self, buffer: Any) -> Served:
        return self._served.get(buffer) or self._served.setdefault(buffer, Served())

    def choose(self, buffer: Any, call: Call) -> _Choice | None:
        """Return what a fresh dispatch gets, or None for the framework's own settings."""
        served, hidden = self.served(buffer), self.row_width(call)
        info = served.infos.get(hidden) or served.infos.setdefault(hidden, self.info(buffer, hidden))
        if (pair := self.policy.settings(info)) is None:
            return None
        if served.last[0] is not pair or served.last[1] != hidden:
            served.last = pair, hidden, (pair, self.arguments(pair)) if self._fits(buffer, info, pair) else None
            if served.last[2]:
                if not served.by_sms:
                    self.policy.took_effect(info)
                served.by_sms[pair.num_sms] = self.arguments(pair)
        return served.last[2]

    def _fits(self, buffer: Any, info: BufferInfo, pair: Pair) -> bool:
        """Decide once for a row width, from values that all ranks share."""
        verdicts = self.served(buffer).verdicts.setdefault(pair, {})
        if info.hidden not in verdicts:
            try:
                self.policy.admit(info, pair)
                self.check_room(buffer, info.hidden, pair)
                verdicts[info.hidden] = True
            except InputError as error:
                if all(verdicts.values()):
                    self.policy.passed_over(info, error, buffer in self.built)
                verdicts[info.hidden] = False
        return all(verdicts.values())

    def prepare_turns(self, buffer: Any, pairs: Sequence[Pair]) -> None:  # noqa: B027
        """Grow a live buffer, where it can, so that it need not while the pairs take turns. Collective."""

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

    def provide(self, buffer: Any, call: Call, info: BufferInfo) -> Sequence[Pair]:
        """Raise the constructor's arguments to what the policy's pairs need, and return those that get room so."""
        return ()

    @abstractmethod
    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        """Raise InputError if the buffer lacks bytes or queue pairs for the pair."""

    def handle_sms(self, handle: Any) -> int:
        """Return the SM count that a handle's calls must be given, or 0 if they need none."""
        return 0

    @abstractmethod
    def info(self, buffer: Any, hidden: int) -> BufferInfo: ...


_IN_FORCE: set[Patch] = set()


def _bearer(handle: Any) -> Any:
    """Return the part of a handle that takes an attribute. A tuple does not, but its tensors do."""
    return handle[1] if isinstance(handle, (tuple, list)) else handle


def _bound_weakly(buffer: Any, name: str, around: Function) -> Function:
    """Return a method to keep on a buffer. A cycle would leave its collective destructor to the garbage collector."""
    reference, kind = weakref.ref(buffer), type(buffer)
    return torch._disable_dynamo(lambda *args, **kwargs: around(getattr(kind, name), reference(), *args, **kwargs))


def mend_imports(installed: Installed) -> Callable[[], object]:
    """Put back `deep_ep.utils.EventOverlap`, whose loss frameworks take for a missing DeepEP. Return the undo."""
    with contextlib.suppress(ImportError):
        utils: Any = importlib.import_module(f"{installed.module.__name__}.utils")
        if not hasattr(utils, "EventOverlap"):
            utils.EventOverlap = installed.module.EventOverlap
            return lambda: delattr(utils, "EventOverlap")
    return lambda: None
