"""Measuring any legal setting without ever losing the job: who is blamed for a failure, and what happens next."""

import time
from collections.abc import Callable

from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.results.format import Trial
from epautotune.search.problem import OutOfTime
from epautotune.space.grid import Space, build_space
from epautotune.space.settings import Setting
from epautotune.tuning.journal import Journal
from epautotune.tuning.risk import FailureRisk, Risk
from epautotune.workers.messages import Failure
from epautotune.workers.pool import CutShort, OutOfMemory, Samples, WorkerPool

_SPARE_RESTARTS = 3  # beyond the cap, for finalists that fail late
_DEFAULT_STRIKES = 3
_BLAMELESS = ("oom", "busy", "bug")  # the setting gets one more try, and is then skipped
_INTERRUPTIONS = 3  # a setting that was running each time the job died is left alone


class DefaultFailed(RunError):
    def __init__(self, setting: Setting, failure: Failure) -> None:
        super().__init__(
            f"the default settings fail too ({setting}), so the fault lies with the installation or the fabric and "
            f"not with a candidate. `epautotune doctor CONFIG` checks both. The failure: {failure}"
        )
        self.silent = failure.kind == "wrong"  # training would not notice it


class Supervisor:
    def __init__(
        self, pool: WorkerPool, config: Config, journal: Journal, on_fatal: Callable[[Setting, Trial], None]
    ) -> None:
        self.pool, self._config, self.journal, self._on_fatal = pool, config, journal, on_fatal
        self.space: Space
        self.candidates: set[Setting] = set()  # empty until `prepare` has a space
        self.restarts = 0
        self.round_s = 0.0  # wall time of one checked round of an op, at the default
        self.tolerated = Risk.NONE  # settings at more risk are deferred
        self.deferred: set[Setting] = set()
        self.skipped: dict[Setting, str] = {}  # never judged, and why
        self.notes: list[str] = []
        self._passed = set(journal.samples)
        self._retried: set[Setting] = set()
        self._strikes = 0

    def prepare(self) -> None:
        """Start the workers on one Buffer that fits the grid and the free memory, and see the default pass."""
        pool = self.pool
        pool.start()
        free_bytes = pool.free_bytes
        while True:
            self.space = build_space(pool.target, self._config, free_bytes)
            try:
                pool.open(self.space.size)
                break
            except OutOfMemory:
                least = pool.target.size(self.space.default).total_bytes
                if self.space.size.total_bytes == least:
                    raise
                free_bytes = max(self.space.size.total_bytes // 2, least)
        self.space = build_space(pool.target, self._config, free_bytes)  # a default may depend on the live buffer
        self.candidates = {setting for settings in self.space.candidates.values() for setting in settings}
        self._risk = FailureRisk(self.candidates)
        for setting in self.space.default:
            self.journal.failures.pop(setting, None)
        for _ in range(2):  # the first calls load or compile kernels, which says nothing about the pace of later ones
            began = time.monotonic()
            if failed := self._try_default():
                self._strike(*failed)
                self._restart(failed[1])
                self._require_default()
            else:
                self.round_s = (time.monotonic() - began) / 2

    @property
    def unjudged(self) -> list[str]:
        """The reasons for skipping candidates that another start could still try."""
        return [why for setting, why in self.skipped.items() if self.journal.interruptions[setting] < _INTERRUPTIONS]

    def usable(self, setting: Setting) -> bool:
        return setting not in self.journal.failures and setting not in self.skipped

    def measure(
        self, setting: Setting, warmup: int, count: int, overlap: bool = False, keep: bool = False
    ) -> Samples | None:
        """Time a setting. None if it fails or is not to be tried now. `keep` journals the samples as the search's."""
        while self._admits(setting):
            if not self.pool.budget.affords((warmup + count) * self.round_s):
                raise OutOfTime
            if self.pool.size is None:  # a trial was cut short to save the rest of the budget
                self.pool.open(self.space.size)
            if setting.op == "combine" and not self._route(setting.num_sms):
                return None
            self.journal.started(setting)
            try:
                outcome = self.pool.trial(setting, warmup, count, overlap)
            except OutOfTime as error:
                if not isinstance(error, CutShort):  # that may be a hang, which must not block the next start too
                    self.journal.ended(setting, [])
                raise
            self.journal.ended(setting, outcome.slowest_us if keep and isinstance(outcome, Samples) else [])
            if isinstance(outcome, Samples):
                self._passed.add(setting)
                return outcome
            self._recover(setting, outcome)
        return None

    def _admits(self, setting: Setting) -> bool:
        if not self.usable(setting):
            return False
        if setting in self._passed:
            return True
        interruptions = self.journal.interruptions[setting]
        if self.restarts >= self._config.deepep.search.max_restarts and self.restarts:
            self.skipped[setting] = f"not tried, as max_restarts = {self._config.deepep.search.max_restarts} is reached"
        elif interruptions >= _INTERRUPTIONS:
            self.skipped[setting] = f"not tried again, as the job ended during its trial {interruptions} times"
        elif max(self._risk.level(setting, self.journal.failures, self._passed), interruptions) > self.tolerated:
            self.deferred.add(setting)
        else:
            return True
        return False

    def _route(self, num_sms: int) -> bool:
        """Get a handle for combine, in a dispatch trial of its own, or combine would get its blame."""
        if num_sms in self.pool.routed:
            return True
        default = self.space.default.dispatch

        def risk(setting: Setting) -> tuple[bool, int]:
            return setting not in self._passed, sum(
                abs(value - getattr(default, name)) for name, value in setting.swept
            )

        carriers = sorted((s for s in self.space.candidates["dispatch"] if s.num_sms == num_sms), key=risk)
        return any(self.measure(carrier, 1, 0) is not None for carrier in carriers)

    def _recover(self, setting: Setting, failure: Failure) -> None:
        """Get the workers going again. A setting is blamed only once the default has passed after it."""
        logger.warning("%s failed (%s): %s", setting, failure.kind, failure if failure.kind == "bug" else failure.cause)
        if setting in self.space.default:
            self._strike(setting, failure)
        else:
            self.skipped[setting] = f"{failure.kind}, not held against it: {failure.cause}"
        with self.pool.budget.phase("restart"):
            # After wrong output the workers are still in step, but the setting may have spoilt their Buffer.
            if failure.kind != "wrong" or self._try_default():
                self._restart(failure)
                self._require_default()
        if setting in self.space.default or (failure.kind in _BLAMELESS and setting in self._retried):
            return
        del self.skipped[setting]
        if failure.kind in _BLAMELESS:
            self._retried.add(setting)
            return
        trial = Trial.of(setting, self.pool.target.transport, status=failure.kind, cause=failure.cause)
        self.journal.failed(setting, trial)
        self._on_fatal(setting, trial)

    def _restart(self, failure: Failure) -> None:
        self.pool.stop()
        self.restarts += 1
        if self.restarts > self._config.deepep.search.max_restarts + _SPARE_RESTARTS:
            raise RunError(f"the workers failed {self.restarts} times, last with: {failure}")

    def _try_default(self) -> tuple[Setting, Failure] | None:
        self.pool.open(self.space.size)
        for setting in self.space.default:
            if isinstance(outcome := self.pool.trial(setting, 1, 0), Failure):
                return setting, outcome
        self._passed.update(self.space.default)
        return None

    def _require_default(self) -> None:
        """Run the default on new workers, which is its second chance."""
        if failed := self._try_default():
            self._strike(*failed, final=True)

    def _strike(self, setting: Setting, failure: Failure, final: bool = False) -> None:
        self._strikes += 1
        if final or failure.kind == "wrong" or self._strikes >= _DEFAULT_STRIKES:
            if failure.kind == "oom":
                raise OutOfMemory(f"the GPU has no room for the benchmark beside the model ({failure.cause})")
            raise DefaultFailed(setting, failure)
        self.notes.append(f"The default ({setting}) failed once, which points at the fabric: {failure.cause}")
