"""Being a guest in the user's process: minding its files, its signal handlers and the limits that would kill it."""

import contextlib
import ctypes
import functools
import gc
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any

_DEPENDENCIES = {"annotated_types", "charset_normalizer", "pydantic", "rich", "tomli", "tomli_w", "yaml"}
_SET_ASIDE: dict[str, Any] = {}  # the library's modules, while the user's have their names
_LIBC = ctypes.CDLL(None)
SHARE_OF_TIMEOUT = 0.5  # for tuning. The rest is for the step that was being waited for anyway
_SHARE_OF_ALLOCATION = 0.25


def _library_path() -> list[str]:
    """Return the import path without the user's folders, which come before the standard library."""
    standard = os.path.dirname(os.__file__)
    return sys.path[sys.path.index(standard) :] if standard in sys.path else sys.path


def _shadow(name: str) -> str | None:
    """Find the user's own file by the name of a module that we may import."""
    if name not in sys.stdlib_module_names and name not in _DEPENDENCIES:
        return None
    spec = PathFinder.find_spec(name, sys.path[: -len(_library_path())])
    # A package with the name of a dependency is a copy of it.
    return spec.origin if spec and not (name in _DEPENDENCIES and spec.submodule_search_locations) else None


def _take_out(names: set[str]) -> dict[str, Any]:
    whole = names - _DEPENDENCIES  # whose parts stay, as they import each other at any time
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n in names or n.partition(".")[0] in whole}


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """In the block, `import statistics` finds the library's module. Outside it, the user's statistics.py as ever."""
    loaded = [(name, file) for name in list(sys.modules) if (file := _shadow(name))]
    theirs = _take_out({name for name, file in loaded if getattr(sys.modules[name], "__file__", None) == file})
    before = set(sys.modules)
    sys.modules.update({name: _SET_ASIDE.pop(name) for name in _SET_ASIDE.keys() - before})
    finder = SimpleNamespace(find_spec=lambda name, *_: _shadow(name) and PathFinder.find_spec(name, _library_path()))
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _SET_ASIDE.update(_take_out(set(filter(_shadow, set(sys.modules) - before))))
        sys.modules.update(theirs)


@contextlib.contextmanager
def passing_signals() -> Iterator[None]:
    """Carry what a signal handler raises to the end of the block, past every `except` that is meant for our errors."""

    class Carried(BaseException):
        pass

    def handle(handler: Callable[..., Any], *args: Any) -> None:
        try:
            handler(*args)
        except Exception as error:
            raise Carried(error) from None

    numbers = range(1, signal.NSIG) if threading.current_thread() is threading.main_thread() else ()
    theirs = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    ours = {n: functools.partial(handle, one) for n, one in theirs.items() if one is not signal.default_int_handler}
    try:
        for number, wrapper in ours.items():
            _set_handler(number, wrapper)
        yield
    except Carried as carried:
        raise carried.args[0] from None
    finally:
        for number, wrapper in ours.items():
            if signal.getsignal(number) is wrapper:  # a handler may have replaced itself
                _set_handler(number, theirs[number])


def _set_handler(number: int, handler: Any) -> None:
    """Change Python's handler alone. `signal.signal` would also drop the one that C code has put in front of it."""
    action = ctypes.create_string_buffer(256)  # more than any `struct sigaction` takes
    _LIBC.sigaction(number, None, action)
    signal.signal(number, handler)
    _LIBC.sigaction(number, action, None)


def _instances(module: str, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), name, None)
    return [item for item in gc.get_objects() if issubclass(type(item), kind)] if kind else []


def heartbeat_s() -> float:
    """Return the shortest time without progress after which NVIDIA's resiliency extension or torchft steps in."""
    limits: list[float | None] = []
    for client in _instances("nvidia_resiliency_ext.fault_tolerance.rank_monitor_client", "RankMonitorClient"):
        if (beats := client.hb_timeouts) and (sections := client.section_timeouts):
            limits += [beats.initial, beats.subsequent, sections.out_of_section, *sections.section.values()]
    # Until a job has pinged it, the in-process watchdog takes any running Python for progress.
    if any(stamp.manual for stamp in _instances("nvidia_resiliency_ext.inprocess.progress_watchdog", "Timestamp")):
        wrappers = _instances("nvidia_resiliency_ext.inprocess.wrap", "Wrapper")
        limits += [wrapper.soft_timeout.total_seconds() for wrapper in wrappers]
    for manager in _instances("torchft.manager", "Manager"):
        limits.append(min(manager._timeout, manager._quorum_timeout).total_seconds())
    return min(filter(None, limits), default=math.inf)


def spare_s() -> float:
    """Return for how long a job's start may tune, by its heartbeats and the end of its Slurm allocation."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    left_s = int(end) - time.time() if end.isdecimal() else 0  # below 0 if the allocation has been extended
    return min(SHARE_OF_TIMEOUT * heartbeat_s(), _SHARE_OF_ALLOCATION * left_s if left_s > 0 else math.inf)
