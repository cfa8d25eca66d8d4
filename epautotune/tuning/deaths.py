"""Remembering the starts of a job that died on our settings, so that one that keeps dying is left alone.

Each rank holds a mark: a locked file with the setting that it runs, and with how it ended. An orderly end removes it.
The next start reads what is left. Nothing here changes what a signal or an exception does to the job.
"""

import atexit
import contextlib
import faulthandler
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch

from epautotune.cluster.channel import Notices
from epautotune.files import try_lock
from epautotune.results.cache import Cache, digest_of

MOST_DEATHS = 2
_WIDTH = 255  # of a mark's first line, which is rewritten in place
_FAILED = "!"  # begins that line after an error
_LOCK_S = 10


class Mark:
    """This process's mark. Its file stays open for good, as signal handlers that others may chain to write there."""

    def __init__(self) -> None:
        self.suspect = ""  # why this start runs the job's own settings
        self.starts = 0  # that have ended in this process
        self.failed = False
        self._file: int | None = None
        self._path: Path | None = None
        self._setting = self._line = ""
        os.register_at_fork(after_in_child=self._disown)

    def open(self, path: Path) -> None:
        if self._path or "EPAUTOTUNE_COMPARE" in os.environ:  # which kills its launches
            return
        with contextlib.suppress(OSError):  # a cache that is only read still serves
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w") as file:
                try_lock(file)
                print(" " * _WIDTH, file=file, flush=True)
                self._file = os.dup(file.fileno()) if self._file is None else os.dup2(file.fileno(), self._file, False)
            self._path, self._setting, self._line = path, "", ""
            faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)
            signal.siginterrupt(signal.SIGTERM, True)  # as Python's own handlers do
            if not faulthandler.is_enabled():
                faulthandler.enable(self._file, all_threads=False)
            atexit.register(self.close)

    def note(self, setting: str | None = None, failed: bool = False) -> None:
        """Write which of our settings would be to blame, if that has changed, and whether the latest call failed."""
        self._setting, self.failed = self._setting if setting is None else setting, failed
        if self._path and self._file and (line := _FAILED * failed + self._setting) != self._line:
            self._line = line
            with contextlib.suppress(OSError):
                os.pwrite(self._file, line.encode()[:_WIDTH].ljust(_WIDTH), 0)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._path and (self.failed or _is_failing()):
            self.note(failed=True)
        elif self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()
                self._path.parent.rmdir()  # once it is empty
        self.suspect, self.failed, self.starts = "", False, self.starts + 1
        self._disown()

    def _disown(self) -> None:
        self._path = None
        if self._file:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._file, False)


def _is_failing() -> bool:
    """Tell whether this process ends on an error of the kind that torch and DeepEP raise, or with a dead device."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().query()
    except RuntimeError:
        return True
    return isinstance(sys.exc_info()[1] or getattr(sys, "last_value", None), RuntimeError)


def start_name() -> str:
    """Name this start of the job, alike on all ranks. A restart, also in the same processes, has another name."""
    return digest_of(Notices("start").claim(str(MARK.starts))[0])


def suspects(cache: Cache, own: Path) -> list[str]:
    """Judge the starts that have ended, besides the `own` one. List the settings that the job has died on."""
    with contextlib.suppress(OSError), (own.parent / "lock").open("a") as lock:
        deadline = time.monotonic() + _LOCK_S
        while not (locked := try_lock(lock)) and time.monotonic() < deadline:  # one of the job's leads reads for all
            time.sleep(0.05)
        for start in sorted(own.parent.glob("*/"), key=os.path.getmtime) if locked else ():
            if start != own and start.is_dir() and (marks := _read(start)) is not None:
                if (setting := _died_on(marks)) is not None:
                    cache.store_death(start.name, setting)
                shutil.rmtree(start)
    return cache.deaths()


def _read(start: Path) -> list[str] | None:
    """Return a start's marks, in the order of their last words. None while it runs."""
    marks = []
    for path in sorted(start.iterdir(), key=os.path.getmtime):
        with path.open("r+", errors="replace") as file:  # NFS locks only a file that is open for writing
            if not try_lock(file):
                return None
            marks.append(file.read(2 * _WIDTH))
    return marks


def _died_on(marks: list[str]) -> str | None:
    """Return the setting that a start died on, which is empty for the job's own. None if it was stopped."""
    spoken = [mark for mark in marks if mark.startswith(_FAILED) or mark[_WIDTH:].strip()]
    if not spoken:  # all were killed at once
        return None
    # A rank that vanished while the others were told to stop is why they were. Otherwise the first to speak tells.
    first = spoken[0]
    if len(spoken) == len(marks) and not (first.startswith(_FAILED) or first[_WIDTH:].lstrip().startswith("Fatal")):
        return None
    return next(filter(None, (mark[:_WIDTH].removeprefix(_FAILED).strip() for mark in (first, *marks))), "")


MARK = Mark()
