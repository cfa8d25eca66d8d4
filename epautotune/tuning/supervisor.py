"""Measuring any legal setting without losing the job: who is blamed for a failure, and a journal to resume from."""

import contextlib
import enum
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.files import try_lock
from epautotune.log import logger
from epautotune.results.format import NewerFormat, Trial, migrate
from epautotune.search.problem import OutOfTime, Space, build_space
from epautotune.space.settings import BufferSize, Setting
from epautotune.space.target import Transport
from epautotune.workers.pool import CutShort, OutOfMemory, Samples, WorkerPool
from epautotune.workers.worker import Failure

FORMAT = 1
_TORN = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError  # what a spoilt line raises


class Journal:
    """What this tune and its interrupted predecessors have learnt. With no file, it lives in memory alone.

    The file has a JSON line for the start and the end of every trial.
    """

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


_SPARE_RESTARTS = 6  # beyond the cap, for finalists that fail late
_BASELINE_STRIKES = 3
_BLAMELESS = ("oom", "busy", "bug")  # a setting that fails twice in these ways is skipped
_INTERRUPTIONS = 3  # a setting that was running each time the job died is left alone
_DEAD_AFTER = 3  # settings of one op and SM count that fail, while none passes
_MOST_REPEATED_ROUNDS = 60


class Risk(enum.IntEnum):
    """How much an untried setting resembles those that failed. Risky ones go last, as a failure costs a restart."""

    NONE = 0
    NEIGHBOUR = 1  # one step from a failure
    LIKELY = 2  # has a value that has failed twice and never passed


class BaselineFailed(RunError):
    def __init__(self, setting: Setting, failure: Failure, stated: bool) -> None:
        whose, own = ("the job's own", "them, ") if stated else ("the default", "")
        super().__init__(
            f"{whose} settings fail too ({setting}), so the fault lies with {own}the installation or the fabric and "
            f"not with a candidate. `epautotune doctor CONFIG` checks these. The failure: {failure}"
        )
        self.silent = failure.kind == "wrong"  # training would not notice it


class Supervisor:
    def __init__(
        self, pool: WorkerPool, config: Config, journal: Journal, ban: Callable[[Setting, Trial], None]
    ) -> None:
        self.pool, self._config, self.journal, self._ban = pool, config, journal, ban
        self.space: Space
        self.size: BufferSize  # of the buffer on which trials run
        self.candidates: set[Setting] = set()  # empty until `prepare` has a space
        self.restarts = 0
        self.round_s = 0.0  # wall time of one checked round of an op, at the baseline
        self.tolerated = Risk.NONE  # settings at more risk are deferred
        self.deferred: set[Setting] = set()
        self.skipped: dict[Setting, str] = {}  # never judged, and why
        self.unjudged: list[str] = []  # the reasons for skipping candidates that another start could still try
        self.notes: list[str] = []
        self._passed = set(journal.samples)
        self._failed_once: dict[Setting, Failure] = {}
        self._unproven: set[Setting] = set()  # have not passed since they failed
        self._rounds = Counter[Setting]()  # run since the workers last failed
        self._owed_rounds: dict[Setting, int] = {}
        self._strikes = 0

    def prepare(self) -> None:
        """Start the workers on one Buffer that fits the grid and the free memory, and see the baseline pass."""
        pool = self.pool
        pool.start()
        free_bytes = pool.free_bytes
        while True:
            self.space = build_space(pool.target, self._config, free_bytes)
            try:
                pool.open(self.space.size)
                break
            except OutOfMemory:
                least = pool.target.size(self.space.baseline).total_bytes
                if self.space.size.total_bytes == least:
                    raise
                free_bytes = max(self.space.size.total_bytes // 2, least)
        self.space = build_space(pool.target, self._config, free_bytes)  # a default may depend on the live buffer
        self.size = self.space.size
        self.candidates = {setting for settings in self.space.candidates.values() for setting in settings}
        for setting in self.space.baseline:
            self.journal.failures.pop(setting, None)
            self.skipped.pop(setting, None)
        for _ in range(2):  # the first calls load or compile kernels, which says nothing about the pace of later ones
            began = time.monotonic()
            if failed := self._try_baseline():
                self._strike(*failed)
                self._restart(failed[1])
            else:
                self.round_s = (time.monotonic() - began) / 2
        self.journal.compiled(pool.kernel_s)
        # The baseline says nothing about compiles if its kernels are on disk by now.
        pool.kernel_s = max(pool.kernel_s, min(self.journal.kernel_s, self._config.deepep.compile_timeout_s))

    def usable(self, setting: Setting) -> bool:
        return setting not in self.journal.failures and setting not in self.skipped

    def measure(
        self, setting: Setting, warmup: int, count: int, overlap: bool = False, keep: bool = False
    ) -> Samples | None:
        """Time a setting. None if it fails or is not to be tried now. `keep` journals the samples as the search's."""
        while self._admits(setting):
            # A fault may need many calls to show, so a second try gets as many as the first had.
            rounds = max(warmup + count, self._owed_rounds.get(setting, 0))
            if not self.pool.budget.affords(rounds * self.round_s + self._compile_s(setting)):
                raise OutOfTime
            self.pool.open(self.size)
            if setting.op == "combine" and not self._route(setting.num_sms):
                return None
            compiles = self.pool.isolated and self.pool.kernels_for([setting]) > 0
            overdue = time.monotonic() + self.pool.compile_s([setting]) + self._config.deepep.trial_timeout_s
            self.journal.started(setting, compiles)
            try:
                outcome = self.pool.trial(setting, rounds - count, count, overlap)
            except OutOfTime as error:
                # A trial that was cut may have hung, which must not block the next start too.
                if not isinstance(error, CutShort) or (compiles and time.monotonic() < overdue):
                    self.journal.ended(setting, [])
                raise
            self.journal.ended(setting, outcome.slowest_us if keep and isinstance(outcome, Samples) else [])
            self.journal.compiled(self.pool.kernel_s)
            self._rounds[setting] += rounds + 1
            if isinstance(outcome, Samples):
                self._pass(setting)
                return outcome
            self._recover(setting, outcome)
        return None

    def _compile_s(self, setting: Setting) -> float:
        """Say how long compiles will take. Where ops share their SMs, a new count is of no use until both have it."""
        tied = self.pool.target.transport.shares_sms and setting.op == "dispatch" and setting not in self._passed
        lacks = tied and not any(s[:2] == ("combine", setting.num_sms) for s in self._passed)
        return self.pool.compile_s([setting, setting._replace(op="combine")] if lacks else [setting])

    def _pass(self, setting: Setting) -> None:
        if setting in self._unproven:
            self.notes.append(f"{setting} failed once and then passed: {self._failed_once[setting].cause}")
        self._passed.add(setting)
        self._unproven.discard(setting)
        self._owed_rounds.pop(setting, None)

    def _admits(self, setting: Setting) -> bool:
        if not self.usable(setting):
            return False
        if setting in self._passed:
            return True
        interruptions, cap = self.journal.interruptions[setting], self._config.deepep.search.max_restarts
        failed = self._failed_beside(setting)
        risk = max(self._risk(setting), interruptions)
        if len(failed) >= _DEAD_AFTER:
            for unproven in failed & self._unproven:
                self._rule_out(unproven, self._failed_once[unproven])
            if self.usable(setting):
                self.skipped[setting] = f"not tried, as {len(failed)} others with this num_sms failed and none passed"
        elif self.restarts >= max(cap, 1):
            self._skip(setting, f"not judged, as max_restarts = {cap} is reached")
        elif setting in self._unproven:
            # Where its neighbours fail too, it is cheaper to find out first whether any of them passes.
            if failed <= {setting} or self.tolerated >= Risk.LIKELY:
                return True
            self.deferred.add(setting)
        elif interruptions >= _INTERRUPTIONS:
            self.skipped[setting] = f"not tried again, as the job ended during its trial {interruptions} times"
        elif risk > self.tolerated:
            self.deferred.add(setting)
        else:
            return True
        return False

    def _risk(self, setting: Setting) -> Risk:
        failed, risk = [other.axes for other in self.journal.failures if other.op == setting.op], Risk.NONE
        for axis, value in setting.axes.items() if failed else ():
            passed = (other.axes[axis] for other in self._passed if other.op == setting.op)
            if sum(other[axis] == value for other in failed) >= 2 and value not in passed:
                return Risk.LIKELY
            own = getattr(self.space.baseline, setting.op).axes[axis]
            values = sorted({*self.space.axes[setting.op].get(axis, ()), own, value})
            step = values.index(value)
            if any(setting.axes | {axis: near} in failed for near in values[max(step - 1, 0) : step + 2]):
                risk = Risk.NEIGHBOUR
        return risk

    def _skip(self, setting: Setting, why: str) -> None:
        """Leave a setting to another start."""
        self.skipped[setting] = why
        self.unjudged.append(why)

    def _failed_beside(self, setting: Setting) -> set[Setting]:
        """Return the failed settings of this op and SM count, unless one of them has passed."""
        failed = {s for s in (*self.journal.failures, *self._unproven) if s[:2] == setting[:2]}
        return set() if failed and any(s[:2] == setting[:2] for s in self._passed) else failed

    def _route(self, num_sms: int) -> bool:
        """Get a handle for combine, in a dispatch trial of its own, or combine would get its blame."""
        if num_sms in self.pool.routed or not self.pool.target.transport.shares_sms:
            return True
        usual = self.space.baseline.dispatch

        def risk(setting: Setting) -> tuple[bool, int]:
            return setting not in self._passed, sum(abs(value - getattr(usual, name)) for name, value in setting.swept)

        carriers = sorted((s for s in self.space.candidates["dispatch"] if s.num_sms == num_sms), key=risk)
        return any(self.measure(carrier, 1, 0) is not None for carrier in carriers)

    def _recover(self, setting: Setting, failure: Failure) -> None:
        """Get the workers going again, and judge the setting once the baseline has passed after it."""
        logger.warning("%s failed (%s): %s", setting, failure.kind, failure if failure.kind == "bug" else failure.cause)
        again, rounds = setting in self._failed_once, min(self._rounds[setting], _MOST_REPEATED_ROUNDS)
        if setting in self.space.baseline:
            self._strike(setting, failure)
        else:
            self.skipped[setting] = f"{failure.kind}, not held against it: {failure.cause}"
        with self.pool.budget.phase("restart"):
            # After wrong output the workers are still in step, but the setting may have spoilt their Buffer.
            if failure.kind != "wrong" or self._try_baseline():
                self._restart(failure)
        if setting in self.space.baseline:
            return
        why = self.skipped.pop(setting)
        if not again:
            self._failed_once[setting], self._owed_rounds[setting] = failure, rounds
            self._unproven.add(setting)
        elif failure.passed_elsewhere:
            self._skip(setting, f"{why}, while another group passed it, which points at that rank's node")
        elif failure.kind in _BLAMELESS or self._failed_once[setting].kind in _BLAMELESS:
            self._skip(setting, why)
        else:
            in_a_row = setting in self._unproven and not self._failed_once[setting].passed_elsewhere
            trial = self._rule_out(setting, failure)
            if in_a_row:
                self._ban(setting, trial)

    def _rule_out(self, setting: Setting, failure: Failure) -> Trial:
        status = "skipped" if failure.kind in _BLAMELESS else failure.kind
        trial = Trial.of(setting, self.pool.target.transport, status=status, cause=failure.cause)
        self._unproven.discard(setting)
        self.journal.failed(setting, trial)
        return trial

    def _restart(self, failure: Failure) -> None:
        """Replace the workers, on which the baseline must then pass."""
        self.pool.stop()
        self._rounds.clear()
        self.restarts += 1
        if self.restarts > self._config.deepep.search.max_restarts + _SPARE_RESTARTS:
            raise RunError(f"the workers failed {self.restarts} times, last with: {failure}")
        if failed := self._try_baseline():
            self._strike(*failed)
            self._restart(failed[1])

    def _try_baseline(self) -> tuple[Setting, Failure] | None:
        self.pool.open(self.space.size)
        failed = self.pool.check(self.space.baseline)
        if failed is None:
            self._passed.update(self.space.baseline)
        return failed

    def _strike(self, setting: Setting, failure: Failure) -> None:
        self._strikes += 1
        if failure.kind == "wrong" or self._strikes >= _BASELINE_STRIKES:
            if failure.kind == "oom":
                raise OutOfMemory(f"the GPU has no room for the benchmark beside the model ({failure.cause})")
            raise BaselineFailed(setting, failure, stated=self.pool.target.baseline is not None)
        self.notes.append(f"The baseline ({setting}) failed once, which points at the fabric: {failure.cause}")


class Replaying:
    """A timer that serves the journal's samples first, so running a search again costs only what is new to it."""

    def __init__(self, supervisor: Supervisor, watch: Callable[[Setting, list[float]], None]) -> None:
        self._supervisor, self._watch = supervisor, watch
        self._served: Counter[Setting] = Counter()

    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        supervisor, first = self._supervisor, self._served[setting]
        missing = first + count - len(supervisor.journal.samples.get(setting, ()))
        if not supervisor.usable(setting) or (
            missing > 0 and not supervisor.measure(setting, warmup, missing, keep=True)
        ):
            return []
        self._served[setting] += count
        samples = supervisor.journal.samples[setting][first : first + count]
        self._watch(setting, samples)
        return samples


class Fresh(NamedTuple):
    """A timer that always measures."""

    supervisor: Supervisor
    overlap: bool = False

    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        samples = self.supervisor.measure(setting, warmup, count, self.overlap)
        return samples.slowest_us if samples else []
