"""The phases of one tune, on the lead rank: search, pick, confirm against the baseline, soak."""

import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from epautotune.cluster.channel import OutOfStep, Relayed
from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.results.format import Traffic, Trial, Tuning
from epautotune.search.finalists import choose_finalists, switchable
from epautotune.search.judge import Confirmation, confirm
from epautotune.search.pick import conclude
from epautotune.search.problem import CurvePoint, Outcome, OutOfTime, Problem
from epautotune.search.statistic import estimate
from epautotune.search.strategies import search
from epautotune.space.settings import OPS, Pair, Setting
from epautotune.tuning.progress import Progress
from epautotune.tuning.risk import Risk
from epautotune.tuning.supervisor import Supervisor
from epautotune.tuning.timers import Fresh, Replaying

_RUNNERS_UP = 3  # for each op and SM count, timed again on new hosts
_OVERLAP_ROUNDS = 5
_CONFIRM_ROUNDS = 20  # at most; a plain gain takes 4
_SOAK_ROUNDS, _SOAK_PASSES, _SOAK_S = 4, (2, 10), 1.0  # passes: the fewest, and the most within that time


@dataclass
class Findings:
    """What a tune has learnt. It is filled in as the phases end, so that one that is stopped still has it."""

    baseline: Pair | None = None
    problem: Problem | None = None
    outcome: Outcome | None = None
    overlap_us: dict[Pair, float] = field(default_factory=dict)
    challenger: Pair | None = None  # the pick, before the confirmation
    confirmation: Confirmation | None = None  # of transfer time
    overlap_confirmation: Confirmation | None = None
    winner: Pair | None = None  # set only after the soak
    finalists: list[Pair] = field(default_factory=list)  # soaked for the job's steps, the baseline first
    by_rank_us: list[list[float]] = field(default_factory=list)
    stopped: RunError | None = None  # why the tune did not finish
    final: bool = False  # another start would find nothing better
    times_us: dict[Setting, float] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    traffic: Traffic | None = None
    tuning: Tuning | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def pair_of(point: CurvePoint) -> Pair:
    return Pair(*(point.settings[op] for op in OPS))


class Tuner:
    def __init__(self, supervisor: Supervisor, config: Config, progress: Progress) -> None:
        self._supervisor, self._pool = supervisor, supervisor.pool
        self._deepep, self._journal, self._budget, self._progress = (
            config.deepep,
            supervisor.journal,
            self._pool.budget,
            progress,
        )
        self._found = Findings()

    def run(self, known: Pair | None = None, finalists: Sequence[Pair] = ()) -> Findings:
        """Tune. If the `known` winners stand a confirmation, nothing is searched and their `finalists` stay."""
        found, supervisor = self._found, self._supervisor
        try:
            self._progress.phase("starting the workers")
            with self._budget.phase("start"):
                supervisor.prepare()
            found.baseline, found.problem = supervisor.space.baseline, self._problem()
            if known and supervisor.candidates.issuperset(known):
                self._settle_on(known, finalists)
                found.winner = known if found.winner == known else None
            # Every further turn follows a failure, and those are capped.
            while found.winner is None:
                self._search()
                pick = self._pick()
                self._settle_on(pick, [pair_of(point) for point in self._finalists(found.outcome)])
            if unjudged := supervisor.unjudged:
                found.stopped = RunError(
                    f"{len(unjudged)} candidates were not judged ({unjudged[-1]}). The next start goes on with them"
                )
        except OutOfTime:
            found.stopped = self._out_of_time()
        except (Relayed, OutOfStep):
            raise
        except RunError as error:
            found.stopped = error
        with self._budget.phase("stop"):
            self._pool.stop(gently=found.winner is not None)
        self._sum_up()
        return found

    def _sum_up(self) -> None:
        found, supervisor, journal, pool = self._found, self._supervisor, self._journal, self._pool
        search, transport = self._deepep.search, pool.target.transport
        # With more memory free, a later start could find something better, and the journal spares it the rest.
        found.final = found.stopped is None and not supervisor.space.short_of_memory
        found.times_us = {setting: estimate(samples) for setting, samples in journal.samples.items()}
        found.times_us |= found.outcome.times_us if found.outcome else {}
        trials = {
            s: Trial.of(s, transport, status="ok", time_us=round(time_us, 3), samples=len(journal.samples.get(s, ())))
            for s, time_us in found.times_us.items()
        }
        trials |= {s: Trial.of(s, transport, status="skipped", cause=why) for s, why in supervisor.skipped.items()}
        found.trials, found.traffic = list((trials | journal.failures).values()), pool.traffic
        found.notes = supervisor.notes + transport.remarks(pool.target, self._deepep)
        found.notes += supervisor.space.notes if found.winner else []
        found.tuning = Tuning(
            strategy=search.strategy,
            objective=search.objective,
            routing=search.routing,
            finished=found.stopped is None,
            max_sms=found.problem.max_sms if found.problem else None,
            candidates=len(supervisor.candidates),
            calls=pool.calls,
            restarts=supervisor.restarts,
            seconds=self._budget.seconds(),
        )

    def _out_of_time(self) -> RunError:
        return RunError("budget_s ran out. Raise [deepep.search] budget_s, or start again: it resumes")

    def _reserve(self, rounds: float, restarts: int = 1) -> None:
        """Keep time for that many rounds of an op and restarts, and for the soak's Buffer: at most half of the rest."""
        pool = self._pool
        new_workers = restarts + bool(self._supervisor.space.size.rdma_bytes)
        reopen_s = (restarts + 1) * pool.open_s + new_workers * pool.start_s
        # New workers may compile the baseline again, and a winner, which costs no more.
        compile_s = 2 * restarts * pool.compile_s(self._supervisor.space.baseline, anew=True)
        needed_s = 1.5 * (rounds * self._supervisor.round_s + reopen_s) + compile_s + 1
        self._budget.reserve_s = min(needed_s, self._budget.left_s / 2)

    def _problem(self) -> Problem:
        return Problem.of(self._supervisor.space, self._pool.target, self._deepep)

    def _search(self) -> None:
        found, supervisor, space, deepep = self._found, self._supervisor, self._supervisor.space, self._deepep
        problem, supervisor.size = self._problem(), space.size
        self._progress.phase("searching", sum(map(len, space.candidates.values())))
        finalists = len({s.num_sms for s in space.candidates["dispatch"]}) * (deepep.search.objective == "overlap")
        self._reserve(60 + 2 * _OVERLAP_ROUNDS * finalists + 100 * (deepep.search.objective == "step"))
        with self._budget.phase("search"):
            with contextlib.suppress(OutOfTime):  # for the report, as a search need not come by the default
                wanted = space.default != space.baseline and not problem.costly
                for setting in filter(self._is_live, space.default if wanted else ()):
                    Replaying(supervisor, self._progress.timed).sample(setting, 1, 1)
            outcome = self._search_once(problem)
            while supervisor.deferred and outcome.finished:
                supervisor.deferred.clear()
                supervisor.tolerated = Risk(min(supervisor.tolerated + 1, Risk.LIKELY))
                outcome = self._search_once(problem)
            if not outcome.finished:
                found.stopped = self._out_of_time()
                # This pass may have been cut before it reached what an earlier one measured.
                stored = {s: estimate(samples) for s, samples in self._journal.samples.items() if self._is_live(s)}
                outcome = conclude(problem, stored | dict(outcome.times_us), finished=False)
            # A setting can fail after its last sample, while making a handle for combine.
            outcome = conclude(
                problem, {s: t for s, t in outcome.times_us.items() if self._is_live(s)}, outcome.finished
            )
            outcome = self._refine(problem, outcome)
            found.outcome = self._retime(problem, outcome) if self._journal.moved else outcome

    def _finalists(self, outcome: Outcome | None) -> list[CurvePoint]:
        """Choose the challengers for the job's steps. Only the user's own cap on SMs holds for them."""
        search, baseline = self._deepep.search, self._supervisor.space.baseline
        cap = search.max_sms or math.inf
        if search.objective != "step" or not outcome or not outcome.pick or baseline.num_sms > cap:
            return []
        baseline_us = sum(outcome.times_us.get(setting, math.inf) for setting in baseline)
        alike = switchable(self._problem(), outcome)
        curve, pick = [point for point in alike.curve if point.num_sms <= cap], alike.pick or outcome.pick
        return choose_finalists(curve, baseline.num_sms, baseline_us, pick.num_sms, search.sm_tolerance)

    def _refine(self, problem: Problem, outcome: Outcome) -> Outcome:
        """Search the chunks at each finalist's SM count, where they were only carried over from the pick's."""
        carried = problem.shares_sms and not problem.costly and self._deepep.search.strategy != "grid"
        if not carried or not outcome.finished or not outcome.pick:
            return outcome
        times_us = dict(outcome.times_us)
        for num_sms in sorted({point.num_sms for point in self._finalists(outcome)} - {outcome.pick.num_sms}):
            there = {op: [s for s in settings if s.num_sms == num_sms] for op, settings in problem.candidates.items()}
            again = self._search_once(dataclasses.replace(problem, candidates=there, default={}, max_sms=None))
            times_us |= again.times_us if again.finished else {}
        return conclude(problem, {s: t for s, t in times_us.items() if self._is_live(s)}, finished=True)

    def _search_once(self, problem: Problem) -> Outcome:
        timer = Replaying(self._supervisor, self._progress.timed)
        return search(self._deepep.search.strategy, problem, timer)

    def _is_live(self, setting: Setting) -> bool:
        return self._supervisor.usable(setting) and setting in self._supervisor.candidates

    def _retime(self, problem: Problem, outcome: Outcome) -> Outcome:
        """Time the finalists again: samples from other hosts are good for a shortlist, but not for the decision."""
        ranked: dict[tuple[str, int], list[Setting]] = defaultdict(list)
        for setting in sorted(outcome.times_us, key=outcome.times_us.__getitem__):
            ranked[setting.op, setting.num_sms].append(setting)
        finalists = {s for settings in ranked.values() for s in settings[:_RUNNERS_UP]} | {*problem.default.values()}
        self._progress.phase("the hosts have changed, so timing the finalists again")
        shortlist = dataclasses.replace(
            problem, candidates={op: sorted(s for s in finalists if s.op == op) for op in OPS}
        )
        again = search(self._deepep.search.strategy, shortlist, Fresh(self._supervisor))
        if not again.finished:
            self._found.stopped = self._out_of_time()
        return again if again.finished else outcome

    def _pick(self) -> Pair:
        outcome, space = self._found.outcome, self._supervisor.space
        assert outcome is not None and self._found.problem is not None
        if outcome.pick is None:
            if not outcome.finished:
                raise OutOfTime
            raise RunError(f"no candidate within max_sms = {space.max_sms} works")
        if self._deepep.search.objective == "step" and (alike := switchable(self._found.problem, outcome).pick):
            # Other chunks rule out the comparison in steps, which a gain within the tolerance is not worth.
            close = alike.time_us <= outcome.pick.time_us * (1 + self._found.problem.tolerance)
            return pair_of(alike if close else outcome.pick)
        if self._deepep.search.objective != "overlap":
            return pair_of(outcome.pick)
        finalists = [pair_of(point) for point in outcome.curve if self._found.problem.allows(point.num_sms)]
        finalists = list(dict.fromkeys([*finalists, pair_of(outcome.pick)]))
        self._progress.phase("timing the finalists beside expert GEMMs")
        self._reserve(60)
        with self._budget.phase("overlap"):
            totals = self._found.overlap_us = self._time_overlapped(finalists)
        return min(totals, key=totals.__getitem__, default=pair_of(outcome.pick))

    def _time_overlapped(self, finalists: list[Pair]) -> dict[Pair, float]:
        timer = Fresh(self._supervisor, overlap=True)
        samples: dict[Setting, list[float]] = defaultdict(list)
        try:
            for turn in range(_OVERLAP_ROUNDS):
                for setting in (setting for pair in finalists for setting in pair):
                    samples[setting] += timer.sample(setting, int(turn == 0), 1)
        except OutOfTime:
            self._found.stopped = self._out_of_time()
        timed = [pair for pair in finalists if all(samples[s] and self._supervisor.usable(s) for s in pair)]
        times_us = {setting: estimate(samples[setting]) for pair in timed for setting in pair}
        if timed and not self._pool.target.transport.shares_sms:
            timed.append(Pair(*(min(settings, key=times_us.__getitem__) for settings in zip(*timed, strict=True))))
        return {pair: sum(times_us[setting] for setting in pair) for pair in timed}

    def _settle_on(self, pick: Pair, challengers: Sequence[Pair]) -> None:
        """Confirm the pick, and soak it and the challengers. Sets the winner, unless it fails on the way."""
        found, baseline = self._found, self._supervisor.space.baseline
        assert found.problem is not None
        if not all(map(self._supervisor.usable, pick)):
            return
        found.challenger, found.confirmation, found.overlap_confirmation = pick, None, None
        if pick != baseline and found.problem.allows(baseline.num_sms):
            self._progress.phase("confirming the winner against the baseline")
            self._reserve(2 * (_SOAK_ROUNDS + 1) * self._pace(pick), restarts=0)
            with self._budget.phase("confirm"):
                if self._deepep.search.objective == "overlap":
                    found.overlap_confirmation = self._confirm(pick, overlap=True)
                found.confirmation = self._confirm(pick, overlap=False)
            if found.confirmation is None:
                return
            verdict = found.overlap_confirmation or found.confirmation
            if not verdict.better:
                if not self._budget.affords(4 * self._supervisor.round_s + self._pool.compile_s(pick)):
                    found.stopped = self._out_of_time()
                pick = baseline
        self._progress.phase("soaking the winner on a Buffer of training's size")
        self._budget.reserve_s = -math.inf  # the baseline's pace says nothing about the winner's; the deadline holds
        with self._budget.phase("soak"):
            finalists = [p for p in dict.fromkeys([baseline, *challengers, pick]) if all(map(self._is_live, p))]
            finalists = [p for p in finalists if self._pool.target.transport.switches_freely(baseline, p)]
            finalists = finalists if challengers and {baseline, pick} <= set(finalists) else []
            transport = self._pool.target.transport
            if not (transport.forgets_kernels and transport.fixed_bytes):  # the same bytes are not worth the compiles
                self._supervisor.size = self._pool.target.size([s for pair in (pick, *finalists) for s in pair])
            self._pool.open(self._supervisor.size)
            if (by_rank_us := self._soak(pick, _SOAK_PASSES[1])) is None:
                return
            found.winner, found.by_rank_us = pick, by_rank_us
            soaked = [pair for pair in finalists if pair == pick or self._soak(pair, _SOAK_PASSES[0]) is not None]
            soaked = [pair for pair in soaked if all(map(self._supervisor.usable, pair))]  # blame can come late
            found.finalists = soaked if {baseline, pick} <= set(soaked) and len(soaked) > 1 else []

    def _pace(self, pair: Pair) -> float:
        """Return its time as a share of the baseline's, or 1 where that is unknown."""
        times_us = self._found.outcome.times_us if self._found.outcome else {}
        own_us, default_us = (sum(times_us.get(s, 0) for s in side) for side in (pair, self._supervisor.space.baseline))
        return min(own_us / default_us, 1) if default_us else 1

    def _confirm(self, pick: Pair, overlap: bool) -> Confirmation | None:
        winner, baseline = (dict(zip(OPS, pair, strict=True)) for pair in (pick, self._supervisor.space.baseline))
        return confirm(Fresh(self._supervisor, overlap), winner, baseline, _CONFIRM_ROUNDS)

    def _soak(self, pair: Pair, most_passes: int) -> list[list[float]] | None:
        """Run all four calls in turn, as training makes them. Return each rank's times, or None if one failed."""
        began = time.monotonic()
        by_rank_us: list[list[float]] = []
        for done in range(most_passes):
            affordable = self._budget.left_s > 2 * (time.monotonic() - began) / max(done, 1)
            if done and (not affordable or (done >= _SOAK_PASSES[0] and time.monotonic() - began > _SOAK_S)):
                break
            halves = []
            for setting in pair:
                samples = self._supervisor.measure(setting, 0, _SOAK_ROUNDS)
                if samples is None:
                    return None
                halves.append(samples.by_rank_us)
            rounds = [[round(a + b, 3) for a, b in zip(*rank, strict=True)] for rank in zip(*halves, strict=True)]
            by_rank_us = [old + new for old, new in zip(by_rank_us, rounds, strict=True)] if by_rank_us else rounds
        return by_rank_us
