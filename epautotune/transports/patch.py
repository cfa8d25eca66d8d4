"""Replacing methods of deep_ep's buffer classes, so that another framework's calls use the winners."""

import contextlib
import functools
import importlib
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from epautotune.errors import InputError
from epautotune.space.settings import OPS, Op, Pair
from epautotune.transports.installed import Installed
from epautotune.transports.unpatched import ORIGINAL

_SETTINGS = "_epautotune_settings"  # on a handle: the arguments that its later calls need, by op

Arguments = dict[Op, dict[str, Any]]


class Site(NamedTuple):
    """What is known of a framework's buffer. Before its first call that may be the rank count alone."""

    backend: str
    num_ranks: int
    num_nodes: int = 1
    hidden: int = 0


class Owner(Protocol):
    def admit(self, site: Site) -> None:
        """Raise InputError if the winners cannot run there."""

    def make_room(self) -> None:
        """The framework is about to build its buffer."""

    def took_effect(self, site: Site, rank: int) -> None: ...

    def passed_over(self, reason: str, rank: int) -> None: ...


@contextlib.contextmanager
def replaced(owner: type, name: str, function: Callable[..., Any], static: bool = False) -> Iterator[None]:
    original, inherited = inspect.getattr_static(owner, name), name not in vars(owner)
    functools.update_wrapper(function, getattr(owner, name))
    setattr(function, ORIGINAL, original)
    setattr(owner, name, staticmethod(function) if static else function)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class Call:
    """A method's arguments by name, however the caller passed them. Cheaper than binding a signature each time."""

    def __init__(self, places: dict[str, int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._places, self.args, self.kwargs = places, list(args), kwargs

    def get(self, name: str, default: Any = None) -> Any:
        place = self._places.get(name, len(self.args))
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            if (place := self._places.get(name, len(self.args))) < len(self.args):
                self.args[place] = value
            else:
                self.kwargs[name] = value


def _places(method: Callable[..., Any]) -> dict[str, int]:
    return {name: place for place, name in enumerate(list(inspect.signature(method).parameters)[1:])}


def intercepted(kind: type, name: str, around: Callable[[Any, Call, Callable[[], Any]], Any]) -> Any:
    """While this context is open, `around(buffer, call, proceed)` stands in for the method."""
    original = getattr(kind, name)
    places = _places(original)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(places, args, kwargs)
        return around(self, call, lambda: original(self, *call.args, **call.kwargs))

    return replaced(kind, name, method)


class Patch(ABC):
    """Gives the winners to every fresh dispatch, and to each later call the settings of its handle."""

    arguments: Arguments

    def __init__(self, installed: Installed, kind: type, winners: Pair, owner: Owner) -> None:
        self.installed, self.kind, self.winners, self.owner = installed, kind, winners, owner
        self.built: weakref.WeakSet[Any] = weakref.WeakSet()
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()
        self._verdicts: weakref.WeakKeyDictionary[Any, dict[int, bool]] = weakref.WeakKeyDictionary()
        self._open = contextlib.ExitStack()

    def install(self) -> None:
        self._open.callback(mend_imports(self.installed))
        for replacement in self.replacements():
            self._open.enter_context(replacement)

    def remove(self) -> None:
        self._open.close()
        for buffer in self._used:
            for op in OPS:
                setattr(buffer, op, _keeping_handles(buffer, op))

    def replacements(self) -> Iterator[Any]:
        for op in OPS:
            yield intercepted(self.kind, op, functools.partial(self._call, op))
        if self.installed.has_v1:
            yield intercepted(self.installed.module.Buffer, "__init__", functools.partial(self._build, "deepep-v1"))
        if self.installed.v2_class:
            yield intercepted(self.installed.v2_class, "__init__", functools.partial(self._build, "deepep-v2"))

    def _build(self, backend: str, buffer: Any, call: Call, proceed: Callable[[], None]) -> None:
        if call.get("low_latency_mode"):
            self.spare_low_latency(call)
        else:
            self.owner.admit(Site(backend, group_size(call), hidden=call.get("hidden", 0)))
            self.owner.make_room()
            self.provide(call)
            self.built.add(buffer)
        proceed()

    def _call(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        handle = call.get("handle")
        if handle is None:
            if not self._takes_winners(buffer, call):
                self.leave(op, buffer, call, None)
                return proceed()
            call.set(**self.arguments[op])
            outputs = proceed()
            if isinstance(outputs, tuple):  # 2.5's deferred dispatch returns an event alone
                setattr(_bearer(outputs[-2]), _SETTINGS, self.arguments)
            return outputs
        if arguments := getattr(_bearer(handle), _SETTINGS, None):
            call.set(**arguments[op])
        elif (num_sms := self.handle_sms(handle)) == self.winners.num_sms and self._takes_winners(buffer, call):
            call.set(**self.arguments[op])
        else:
            self.leave(op, buffer, call, num_sms)
        return proceed()

    def _takes_winners(self, buffer: Any, call: Call) -> bool:
        rows = call.get("x")
        hidden = (rows[0] if isinstance(rows, tuple) else rows).shape[-1]
        if getattr(buffer, "low_latency_mode", False) or not self.fits(buffer, hidden):
            return False
        if buffer not in self._used:
            self._used.add(buffer)
            self.owner.took_effect(self.site(buffer, hidden), self.rank(buffer))
        return True

    def fits(self, buffer: Any, hidden: int) -> bool:
        """Decided once for a buffer and a row width, from values that all ranks share. A width of 0 is unknown."""
        verdicts = self._verdicts.setdefault(buffer, {})
        if hidden not in verdicts:
            try:
                self.owner.admit(self.site(buffer, hidden))
                self.check_room(buffer, hidden)
                verdicts[hidden] = True
            except InputError as error:
                if buffer in self.built:
                    raise
                if all(verdicts.values()):
                    self.owner.passed_over(str(error), self.rank(buffer))
                verdicts[hidden] = False
        return all(verdicts.values())

    def spare_low_latency(self, call: Call) -> None:  # noqa: B027
        """Undo whatever the patch did to the arguments of a low-latency Buffer."""

    @abstractmethod
    def provide(self, call: Call) -> None:
        """Raise the constructor's arguments to what the winners need."""

    @abstractmethod
    def check_room(self, buffer: Any, hidden: int) -> None:
        """Raise InputError if the buffer lacks bytes or queue pairs for the winners."""

    @abstractmethod
    def leave(self, op: Op, buffer: Any, call: Call, handle_sms: int | None) -> None:
        """Set up a call that must not use the winners."""

    @abstractmethod
    def handle_sms(self, handle: Any) -> int: ...

    @abstractmethod
    def site(self, buffer: Any, hidden: int) -> Site: ...

    @abstractmethod
    def rank(self, buffer: Any) -> int: ...


def group_size(call: Call) -> int:
    group = call.get("group")
    return int(call.get("comm").Get_size() if group is None else group.size())


def _bearer(handle: Any) -> Any:
    """V1's handle is a tuple, which takes no attribute. Its tensors do."""
    return handle[1] if isinstance(handle, tuple | list) else handle


def _keeping_handles(buffer: Any, op: Op) -> Callable[..., Any]:
    """What stays on a buffer once the class is restored, since a handle may still await its backward pass."""
    # Weak, as a cycle would leave the buffer's collective destructor to the garbage collector.
    reference, places = weakref.ref(buffer), _places(getattr(type(buffer), op))

    def method(*args: Any, **kwargs: Any) -> Any:
        call, this = Call(places, args, kwargs), reference()
        if arguments := getattr(_bearer(call.get("handle")), _SETTINGS, None):
            call.set(**arguments[op])
        return getattr(type(this), op)(this, *call.args, **call.kwargs)

    return method


def mend_imports(installed: Installed) -> Callable[[], object]:
    """Put back `deep_ep.utils.EventOverlap`, whose loss in 2.x older frameworks take for a missing DeepEP.

    Returns what undoes that.
    """
    with contextlib.suppress(ImportError):
        utils: Any = importlib.import_module(f"{installed.module.__name__}.utils")
        if not hasattr(utils, "EventOverlap"):
            utils.EventOverlap = installed.module.EventOverlap
            return lambda: delattr(utils, "EventOverlap")
    return lambda: None
