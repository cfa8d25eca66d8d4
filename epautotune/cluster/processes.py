"""Starting Python processes that import what this one does, and do not outlive it."""

import ctypes
import os
import signal
import sys
import time

PARENT_VARIABLE = "EPAUTOTUNE_PARENT_PID"
SWITCH_VARIABLE = "EPAUTOTUNE_SWITCH"  # the config with which a script's own processes switch on
STARTED = time.time()  # the switch imports this at once, however late DeepEP follows
_PR_SET_PDEATHSIG = 1


def python_running(module: str) -> list[str]:
    """`python -m MODULE` on this process's own import path, so that it finds the same deep_ep and epautotune.

    Plain `-m` would put the working directory first, which may be a clone of DeepEP that was never built.
    """
    code = (
        f"import runpy, sys; sys.path[:] = {list(map(str, sys.path))!r}; runpy.run_module({module!r}, None, '__main__')"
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
