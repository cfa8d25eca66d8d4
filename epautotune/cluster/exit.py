"""Ending a command's process with the exit code it chose.

Gloo's threads outlive `destroy_process_group` while anything refers to the group, as torch's own modules can. One
that asks for the GIL to free a tensor during the interpreter's teardown aborts the process, after the work is done.
"""

import atexit
import contextlib
import os
import sys
from typing import NoReturn

_teardown_is_safe = True


def skip_teardown() -> None:
    """For a process that has started a gloo group."""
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
