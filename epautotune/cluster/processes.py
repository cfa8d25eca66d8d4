"""Python processes: starting, watching and ending those that must not outlive this one, and its place in its job."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import time
from typing import NoReturn

from epautotune.log import ensure_visible, logger

PARENT_VARIABLE = "EPAUTOTUNE_PARENT_PID"
SWITCH_VARIABLE = "EPAUTOTUNE_SWITCH"  # the config with which a script's own processes switch on
STARTED = time.time()  # the switch imports this at once, however late DeepEP follows
_PR_SET_PDEATHSIG = 1


def python_running(module: str) -> list[str]:
    """`python -m MODULE` on this process's own import path, so that it finds the same deep_ep and epautotune.

    Plain `-m` would put the working directory first, which may be a clone of DeepEP that was never built.
    """
    path = list(map(str, sys.path))
    code = (  # the standard library comes first until `own_imports` keeps the user's files from shadowing it
        f"import sys; sys.path[:] = {[os.path.dirname(os.__file__), *path]!r}; import runpy\n"
        f"from epautotune.cluster.guest import own_imports; sys.path[:] = {path!r}\n"
        f"with own_imports(): runpy.run_module({module!r}, None, '__main__')"
    )
    return [sys.executable, "-X", "faulthandler", "-c", code]


def child_environment(**extra: str) -> dict[str, str]:
    return {**os.environ, SWITCH_VARIABLE: "", PARENT_VARIABLE: str(os.getpid()), **extra}


def die_with_parent() -> None:
    """In a process given `child_environment`: be killed when the thread that started it ends, however it ends."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent is None or sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != int(parent):  # it ended before the line above
        os._exit(1)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"


_SLACK_S = 0.5


class Stopwatch:
    """For a loop that reads it at every pass. A pass that takes far too long means that the process did not run."""

    def __init__(self) -> None:
        self._last, self._waited_s = time.monotonic(), 0.0

    def read(self, expected_s: float) -> float:
        """Return the seconds waited so far. `expected_s` is the longest that the loop meant to sleep in this pass."""
        now = time.monotonic()
        self._waited_s += min(now - self._last, expected_s + _SLACK_S)
        self._last = now
        return self._waited_s


_teardown_is_safe = True


def skip_teardown() -> None:
    """Have `leave` skip the interpreter's teardown, in a process that has started a gloo group.

    Gloo's threads outlive `destroy_process_group` while anything refers to the group, as torch's own modules can. One
    that asks for the GIL to free a tensor during the teardown aborts the process, after the work is done.
    """
    global _teardown_is_safe
    _teardown_is_safe = False


def leave(code: int) -> NoReturn:
    if _teardown_is_safe:
        sys.exit(code)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # its reader has gone, or it is closed
            stream.flush()
    os._exit(code)


IN_USE: set[str] = set()  # the transports that were seen or named, which leaves nothing to explain
CALLS = "calls"  # in the job's store: claimed by the first rank to call a transport that is tuned
_WORKER_S = 0.5  # of CPU time: less than importing torch takes, and more than a library's look at the machine


def warn(text: str) -> None:
    """Warn once in a job, unless epautotune is switched off."""
    from epautotune.config.schema import is_disabled

    if is_first_rank() and not is_disabled():
        ensure_visible()
        logger.warning("%s", text)


def name_untuned(title: str) -> None:
    """Say, once in a job, that the framework is building a transport that is not tuned."""
    if title not in IN_USE:
        warn(f"the framework uses {title}, which epautotune does not tune. It keeps its own settings there")
    IN_USE.add(title)


def is_launcher() -> bool:
    """Tell, as it ends, whether this process is no rank and has left the work to others that got the switch."""
    started_workers = "ray" in sys.modules or os.times().children_user > _WORKER_S
    return started_workers and "RANK" not in os.environ and bool(os.environ.get(SWITCH_VARIABLE))


def is_first_rank() -> bool:
    """Tell whether this process speaks for the job, also before torch.distributed is up."""
    dist = sys.modules.get("torch.distributed")
    return bool(dist.get_rank() == 0 if dist and dist.is_initialized() else os.environ.get("RANK", "0") == "0")


def switched_off() -> bool:
    """Tell whether the framework must be left alone, and say so if it must."""
    from epautotune.config.schema import is_disabled

    if is_disabled() and is_first_rank():
        ensure_visible()
        logger.info("EPAUTOTUNE_DISABLE is set, so nothing is tuned or patched: the framework keeps its own settings")
    return is_disabled()
