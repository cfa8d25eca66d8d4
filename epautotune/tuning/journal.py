"""A JSON line for the start and the end of every trial, so that an interrupted tune goes on where it stopped."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from epautotune.files import try_lock
from epautotune.log import logger
from epautotune.results.format import NewerFormat, Trial, migrate
from epautotune.space.settings import Setting
from epautotune.space.target import Transport

FORMAT = 1
_TORN = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError  # what a spoilt line raises


class Journal:
    """What this tune and its interrupted predecessors have learnt. With no file, it lives in memory alone."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.samples: dict[Setting, list[float]] = defaultdict(list)  # the search's, in the order taken
        self.failures: dict[Setting, Trial] = {}
        self.interruptions: Counter[Setting] = Counter()  # trials that began and never ended
        self.kernel_s = 0.0  # what compiling one kernel has taken
        self._excused: set[Setting] = set()  # interrupted once, in what was most likely a compile
        self._hosts: set[str] = set()  # one digest for each set of hosts that the samples came from
        self._file: IO[str] | None = None
        self._current_hosts = ""

    @property
    def moved(self) -> bool:
        """True if any samples come from other hosts than this run's."""
        return bool(self._hosts - {self._current_hosts})

    def started(self, setting: Setting, compiles: bool = False) -> None:
        self._record({"event": "start", "setting": [setting.op, setting.knobs], "compiles": compiles})

    def compiled(self, kernel_s: float) -> None:
        if kernel_s > self.kernel_s:
            self._record({"event": "compiled", "kernel_s": kernel_s})

    def ended(self, setting: Setting, samples_us: list[float]) -> None:
        self._record({"event": "end", "setting": [setting.op, setting.knobs], "us": samples_us})

    def failed(self, setting: Setting, trial: Trial) -> None:
        outcome = trial.model_dump(exclude_none=True)
        self._record({"event": "failed", "setting": [setting.op, setting.knobs], "trial": outcome})

    def _record(self, entry: dict[str, Any]) -> None:
        self._apply(entry)
        if self._file is None:
            return
        try:
            self._file.write(json.dumps(entry) + "\n")
            self._file.flush()
        except OSError as error:
            logger.warning("the journal cannot be written (%s), so this tune cannot be resumed", error.strerror)
            self._file = None

    def _apply(self, entry: dict[str, Any]) -> None:
        if entry["event"] == "run":
            self._current_hosts = str(entry["hosts"])
            self.kernel_s *= 0.9  # a figure that a pause has inflated must not stop every later start
            return
        if entry["event"] == "compiled":
            self.kernel_s = float(entry["kernel_s"]) if 0 <= entry["kernel_s"] < 1e4 else 0.0
            return
        op, knobs = entry["setting"]
        setting = self._transport.setting(op, **{name: int(value) for name, value in knobs.items()})
        Trial.of(setting, self._transport, status="ok")  # refuses an op or a knob that a changed byte has spoilt
        if entry["event"] == "start" and entry.get("compiles") and setting not in self._excused:
            self._excused.add(setting)
        elif entry["event"] == "start":
            self.interruptions[setting] += 1
        elif entry["event"] == "failed":
            self.failures[setting] = Trial.of(
                setting, self._transport, status=entry["trial"]["status"], cause=entry["trial"].get("cause")
            )
        elif entry["event"] == "end":
            del self.interruptions[setting]
            self._excused.discard(setting)
            if samples_us := [float(value) for value in entry["us"] if 0 <= value < 1e15]:
                self.samples[setting] += samples_us
                self._hosts.add(self._current_hosts)

    def _replay(self, text: str, forced: bool) -> bool:
        """Take in an earlier run. False if the text is not a journal that this tune may continue."""
        header, *lines = text.split("\n")
        try:
            opening = json.loads(header)
            newer = opening["format"] > FORMAT
            # --force discards what an ordinary tune left, but its own requeue resumes.
            if not newer and (opening["format"] != FORMAT or (forced and not opening["forced"])):
                return False
        except _TORN:
            return False
        if newer:
            raise NewerFormat
        for line in lines:
            with contextlib.suppress(*_TORN):
                self._apply(migrate(json.loads(line)))
        return True


@contextlib.contextmanager
def open_journal(path: Path | None, transport: Transport, hosts: str, forced: bool) -> Iterator[Journal]:
    journal = Journal(transport)
    if path is None:
        yield journal
        return
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a+", errors="replace")
            stack.callback(_close, file)
            if not try_lock(file):  # without locks two writers mix whole lines, which is harmless
                raise BlockingIOError
            file.seek(0)
            if journal._replay(file.read(), forced):
                file.write("\n")  # ends a torn line
            else:
                file.truncate(0)
                file.write(json.dumps({"format": FORMAT, "forced": forced}) + "\n")
            journal._file = file
        except BlockingIOError:
            logger.info("another job is tuning the same workload and holds %s, so this one keeps no journal", path)
        except NewerFormat:
            logger.warning("a newer version wrote %s, so it is left as it is and this tune keeps no journal", path)
        except OSError as error:
            logger.warning("no journal at %s (%s), so this tune cannot be resumed", path, error.strerror)
        if journal.samples or journal.failures:
            logger.info("resuming from %s, which has %d settings", path, len({*journal.samples, *journal.failures}))
        journal._record({"event": "run", "hosts": hosts})
        yield journal


def discard(journal: Journal) -> None:
    """Remove a finished tune's file, unless it is another job's."""
    if journal._file is not None:
        with contextlib.suppress(OSError):
            Path(journal._file.name).unlink()


def _close(file: IO[str]) -> None:
    with contextlib.suppress(OSError):  # a full disk fails the last flush too
        file.close()
