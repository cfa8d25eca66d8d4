"""The phases of one tune, on the lead rank, and showing them: search, pick, confirm against the baseline, soak."""

import contextlib
import dataclasses
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from epautotune.cluster.channel import OutOfStep, Relayed
from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.results.format import Traffic, Trial, Tuning
from epautotune.search.problem import (
    FEWER,
    Confirmation,
    CurvePoint,
    Outcome,
    OutOfTime,
    Problem,
    at_own_sms,
    choose_finalists,
    conclude,
    confirm,
    curve_of,
    estimate,
    pick_of,
)
from epautotune.search.strategies import Forecast, search
from epautotune.space.settings import OPS, Pair, Setting, Values
from epautotune.tuning.supervisor import Fresh, Replaying, Risk, Supervisor

_LINE_EVERY_S = 10


class Progress:
    def __init__(self, verbose: bool, draw: Callable[[str, int, int | None], None] | None) -> None:
        self._verbose, self._draw = verbose, draw
        self._text, self._total = "", 0
        self._seen: set[Setting] = set()
        self._last_line = time.monotonic()

    def phase(self, text: str, total: int = 0) -> None:
        """`total` is the number of candidates, where the phase goes through some."""
        self._text, self._total, self._seen = text, total, set()
        if self._draw:
            self._draw(text, 0, total or None)
        else:
            logger.info("%s", f"{text} among {total} candidates" if total else text)

    def timed(self, setting: Setting, samples_us: list[float]) -> None:
        self._seen.add(setting)
        if self._verbose:
            logger.info("%s: %s us", setting, ", ".join(f"{value:.0f}" for value in samples_us))
        if self._draw:
            self._draw(f"{self._text}: {setting}", len(self._seen), self._total)
        elif self._total and time.monotonic() - self._last_line > _LINE_EVERY_S:
            self._last_line = time.monotonic()
            logger.info("%s: %d of %d candidates timed", self._text, len(self._seen), self._total)


@contextlib.contextmanager
def open_progress(verbose: bool, bar: bool) -> Iterator[Progress]:
    if not (bar and sys.stderr.isatty()):
        yield Progress(verbose, None)
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(20), progress.TimeElapsedColumn(), progress.TextColumn("{task.description}")
    display = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False
    )
    with display:
        task = display.add_task("", total=None)
        yield Progress(
            verbose, lambda text, done, total: display.update(task, description=text, completed=done, total=total)
        )


_RUNNERS_UP = 3  # for each op and SM count, timed again on new hosts
_OVERLAP_ROUNDS = 5
_CONFIRM_ROUNDS = 20  # at most; a plain gain takes 4
_FINALIST_ROUNDS = 100  # kept back for their soak
_SOAK_ROUNDS, _SOAK_PASSES, _SOAK_S = 4, (2, 10), 1.0  # passes: the fewest, and the most within that time


@dataclass
class Findings:
    """What a tune has learnt. It is filled in as the phases end, so that one that is stopped still has it."""

    problem: Problem | None = None
    outcome: Outcome | None = None
    overlap_us: dict[Pair, float] = field(default_factory=dict)
    challenger: Pair | None = None  # the pick, before the confirmation
    confirmation: Confirmation | None = None  # of transfer time
    overlap_confirmation: Confirmation | None = None
    winner: Pair | None = None  # set only after the soak
    finalists: list[Pair] = field(default_factory=list)  # soaked for the job's steps, the baseline first
    home: Pair | None = None  # the finalist with the baseline's SM counts, confirmed to be faster than it
    soaked_us: dict[Setting, float] = field(default_factory=dict)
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


def _sms(pair: Pair) -> list[int]:
    return [setting.num_sms for setting in pair]


class Tuner:
    def __init__(self, supervisor: Supervisor, config: Config, progress: Progress) -> None:
        self._supervisor, self._pool, self._journal = supervisor, supervisor.pool, supervisor.journal
        self._config, self._deepep, self._budget = config, config.deepep, supervisor.pool.budget
        self._progress, self._strategy, self._found = progress, config.deepep.search.strategy, Findings()
        self._problem: Problem
        self._baseline: Pair
        self._shared: Values | None = None  # the knobs of every candidate, where both ops must have the same

    def run(self, known: Pair | None = None, finalists: Sequence[Pair] = ()) -> Findings:
        """Tune. Nothing is searched if the `known` winners, and the home among their `finalists`, are confirmed."""
        found, supervisor = self._found, self._supervisor
        try:
            self._progress.phase("starting the workers")
            with self._budget.phase("start"):
                supervisor.prepare()
            self._baseline = supervisor.space.baseline
            self._problem = found.problem = Problem.of(supervisor.space, self._pool.target, self._deepep)
            if known and supervisor.candidates.issuperset(known):
                self._reconfirm(known, finalists)
            if found.winner is None:
                self._forecast()
            if found.winner is None and self._pool.target.transport.ties_ops(self._pool.target):
                self._settle_shared_knobs()
            # Every further turn follows a failure, and those are capped.
            while found.winner is None:
                found.outcome = self._search()
                if winner := self._confirmed(pick := self._pick(found.outcome)):
                    self._soak_all(winner, self._finalists(pick, confirmed=winner == pick))
            if unjudged := supervisor.unjudged:
                found.stopped = RunError(
                    f"{len(unjudged)} candidates were not judged ({unjudged[-1]}). The next start goes on with them"
                )
        except OutOfTime:
            self._ran_out()
        except (Relayed, OutOfStep):
            raise
        except RunError as error:
            found.stopped = error
        with self._budget.phase("stop"):
            self._pool.stop(gently=found.winner is not None)
        self._sum_up()
        return found

    def _forecast(self) -> None:
        forecast = Forecast.of(self._problem, self._pool.target, self._strategy)
        seconds, left_s = forecast.seconds(self._supervisor.round_s, self._pool.kernel_s), self._budget.left_s
        limit = f". budget_s stops it in {left_s:.0f} s, and the next start goes on from there" * (seconds > left_s)
        logger.info("tuning should take roughly %.0f s more, for %s at the baseline's pace%s", seconds, forecast, limit)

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
        trials |= journal.failures
        found.trials, found.traffic = [trials[s] for op in OPS for s in sorted(trials) if s.op == op], pool.traffic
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
            kernel_s=round(pool.kernel_s, 3) or None,
            seconds=self._budget.seconds(),
        )

    def _ran_out(self) -> None:
        self._found.stopped = RunError(
            "budget_s ran out, or the time that the job's own limits allow. Start again: it resumes"
        )

    def _reserve(self, rounds: float, restarts: int = 1, counts: int = 0) -> None:
        """Keep time for rounds of an op, restarts, new SM counts and the soak's Buffer: at most half of the rest."""
        pool = self._pool
        new_workers = restarts + bool(self._supervisor.space.size.rdma_bytes)
        reopen_s = (restarts + 1) * pool.open_s + new_workers * pool.start_s
        # New workers may compile the baseline again, and a winner, which costs no more.
        compile_s = 2 * restarts * pool.compile_s(self._baseline, anew=True)
        compile_s += counts * pool.compile_s(self._baseline.at(0))  # no kernel has 0 SMs yet
        needed_s = 1.5 * (rounds * self._supervisor.round_s + reopen_s) + compile_s + 1
        self._budget.reserve_s = min(needed_s, self._budget.left_s / 2)

    def _settle_shared_knobs(self) -> None:
        """Choose the knobs that both ops must share, at the baseline's SM counts. That leaves the search the SMs."""
        there, baseline, problem = self._at_own_sms(), self._baseline, self._problem
        pairs = [Pair(d, c) for d in there for c in there if (d.op, c.op) == OPS and d.swept == c.swept]
        self._progress.phase("choosing what dispatch and combine share")
        self._reserve(60 + _FINALIST_ROUNDS, counts=1)
        with self._budget.phase("search"):
            times_us = self._time_all([setting for pair in pairs for setting in pair])
        totals = {pair: sum(times_us.get(setting, math.inf) for setting in pair) for pair in pairs}
        best = min(pairs, key=totals.__getitem__)
        best = best if best != baseline and self._beats_baseline(best) else baseline
        self._shared = best.dispatch.swept
        self._supervisor.candidates = self._supervisor.candidates.union(best)
        problem = problem.among([setting for setting in self._supervisor.candidates if setting.swept == self._shared])
        self._problem = self._found.problem = dataclasses.replace(problem, default=dict(zip(OPS, best, strict=True)))

    def _search(self) -> Outcome:
        supervisor, space, problem = self._supervisor, self._supervisor.space, self._problem
        supervisor.size = space.size
        self._progress.phase("searching", len(supervisor.candidates))
        overlap_rounds = 2 * _OVERLAP_ROUNDS * len({s.num_sms for s in space.candidates["dispatch"]})
        rounds = {"overlap": overlap_rounds, "step": _FINALIST_ROUNDS}.get(problem.objective, 0)
        self._reserve(60 + rounds, counts=min(problem.finalist_trials("dispatch")[0], 2))  # home, and another count
        with self._budget.phase("search"):
            if space.default != space.baseline and not problem.costly:  # the report wants it, and a search may miss it
                with contextlib.suppress(OutOfTime):
                    for setting in filter(self._is_live, space.default):
                        self._replaying().sample(setting, 1, 1)
            while (outcome := search(self._strategy, problem, self._replaying())).finished and supervisor.deferred:
                supervisor.deferred.clear()
                supervisor.tolerated = Risk(min(supervisor.tolerated + 1, Risk.LIKELY))
            times_us = dict(outcome.times_us)
            if not outcome.finished:
                self._ran_out()
                # This pass may have been cut before it reached what an earlier one measured.
                times_us = {s: estimate(samples) for s, samples in self._journal.samples.items()} | times_us
            # A setting can fail after its last sample, while making a handle for combine.
            outcome = conclude(problem, {s: t for s, t in times_us.items() if self._is_live(s)}, outcome.finished)
            return self._retime(outcome) if self._journal.moved else outcome

    def _replaying(self) -> Replaying:
        return Replaying(self._supervisor, self._progress.timed)

    def _is_live(self, setting: Setting) -> bool:
        candidate = setting in self._supervisor.candidates and self._shared in (None, setting.swept)
        return candidate and self._supervisor.usable(setting)

    def _retime(self, outcome: Outcome) -> Outcome:
        """Time the leaders again: samples from other hosts are good for a shortlist, but not for the decision."""
        ranked: dict[tuple[str, int], list[Setting]] = defaultdict(list)
        for setting in sorted(outcome.times_us, key=outcome.times_us.__getitem__):
            ranked[setting.op, setting.num_sms].append(setting)
        leaders = {s for each in ranked.values() for s in each[:_RUNNERS_UP]} | {*self._problem.default.values()}
        self._progress.phase("the hosts have changed, so timing the finalists again")
        again = search(self._strategy, self._problem.among(leaders), Fresh(self._supervisor))
        if not again.finished:
            self._ran_out()
        return again if again.finished else outcome

    def _pick(self, outcome: Outcome) -> Pair:
        problem = self._problem
        if outcome.pick is None:
            raise RunError(f"no candidate within max_sms = {problem.max_sms} works") if outcome.finished else OutOfTime
        pick = pair_of(outcome.pick)
        if problem.objective != "overlap":
            return pick
        self._progress.phase("timing the finalists beside expert GEMMs")
        self._reserve(60)
        with self._budget.phase("overlap"):
            curve = curve_of(problem, self._flank(self._baseline, pick, lambda s: problem.allows(s.num_sms)))
            finalists = [*(pair_of(point) for point in curve if problem.allows(point.num_sms)), pick]
            totals = self._found.overlap_us = self._time_overlapped(list(dict.fromkeys(finalists)))
        return min(totals, key=totals.__getitem__, default=pick)

    def _time_overlapped(self, finalists: list[Pair]) -> dict[Pair, float]:
        timer = Fresh(self._supervisor, overlap=True)
        samples: dict[Setting, list[float]] = defaultdict(list)
        try:
            for turn in range(_OVERLAP_ROUNDS):
                for setting in (setting for pair in finalists for setting in pair):
                    samples[setting] += timer.sample(setting, int(turn == 0), 1)
        except OutOfTime:
            self._ran_out()
        timed = [pair for pair in finalists if all(samples[s] and self._supervisor.usable(s) for s in pair)]
        times_us = {setting: estimate(samples[setting]) for pair in timed for setting in pair}
        if timed and not self._pool.target.transport.shares_sms:
            timed.append(Pair(*(min(settings, key=times_us.__getitem__) for settings in zip(*timed, strict=True))))
        return {pair: sum(times_us[setting] for setting in pair) for pair in timed}

    def _reconfirm(self, known: Pair, finalists: Sequence[Pair]) -> None:
        baseline = self._baseline
        legal = self._supervisor.candidates.union(self._at_own_sms() if finalists else ())
        finalists = [pair for pair in finalists if pair != baseline and legal.issuperset(pair)]
        homes = [pair for pair in finalists if _sms(pair) == _sms(baseline)]
        if self._confirmed(known) == known and all(home == known or self._beats_baseline(home) for home in homes):
            self._soak_all(known, finalists)

    def _at_own_sms(self) -> list[Setting]:
        return at_own_sms(self._pool.target, self._config, self._supervisor.space)

    def _finalists(self, pick: Pair, confirmed: bool) -> list[Pair]:
        """Choose what meets the baseline in the job's steps. Only the user's own cap on SMs holds for them."""
        search, baseline = self._deepep.search, self._baseline
        if search.objective != "step" or baseline.num_sms > (search.max_sms or math.inf):
            return []
        self._progress.phase("choosing the finalists for the job's steps")
        self._reserve(_FINALIST_ROUNDS, restarts=0)
        with self._budget.phase("search"):
            home = self._home(pick, confirmed)
            challengers = [pair for pair in self._challengers(home, pick) if _sms(pair) != _sms(baseline)]
        return sorted({home, *challengers} - {baseline}, key=lambda pair: (pair.num_sms, pair))

    def _home(self, pick: Pair, confirmed: bool) -> Pair:
        """Return the fastest settings at the baseline's SM counts if they are confirmed, or else the baseline."""
        if self._shared:
            return Pair(*self._problem.default.values())
        if _sms(pick) == _sms(self._baseline):
            return pick if confirmed else self._baseline
        there = self._at_own_sms()
        if self._problem.costly:  # only the pick's other knobs are worth their compiles
            there = [s for s in there if s.swept == getattr(pick, s.op).swept]
        times_us = self._search_among(there)
        timed = [s for s in times_us if s.num_sms == getattr(self._baseline, s.op).num_sms]
        best = self._baseline._replace(**{s.op: s for s in sorted(timed, key=times_us.__getitem__, reverse=True)})
        return best if best != self._baseline and self._beats_baseline(best) else self._baseline

    def _challengers(self, home: Pair, pick: Pair) -> list[Pair]:
        """Return settings at other SM counts that can take turns with `home` on a live buffer."""
        problem, search = self._problem, self._deepep.search

        def takes_turns(setting: Setting) -> bool:
            turns = self._pool.target.transport.switches_freely(home, home._replace(**{setting.op: setting}))
            return turns and setting.num_sms <= (search.max_sms or math.inf)

        def choose(times_us: dict[Setting, float]) -> list[Pair]:
            alike = {setting: time_us for setting, time_us in times_us.items() if takes_turns(setting)}
            fastest = pick_of(problem, alike)
            lead = pick if all(map(takes_turns, pick)) else pair_of(fastest) if fastest else home
            points = choose_finalists(curve_of(problem, alike), home.num_sms, lead.num_sms, search.sm_tolerance)
            return [lead, *(pair_of(point) for point in points if point.num_sms != lead.num_sms)]

        times_us = self._flank(home, pick, takes_turns)
        if not problem.costly:  # the chunks at each count may only have been carried over from the pick's
            for num_sms in sorted({pair.num_sms for pair in choose(times_us)} - {pick.num_sms, home.num_sms}):
                there = (setting for setting in self._supervisor.candidates if setting.num_sms == num_sms)
                times_us = self._search_among(filter(takes_turns, there))
        return choose(times_us)

    def _flank(self, home: Pair, pick: Pair, wanted: Callable[[Setting], bool]) -> dict[Setting, float]:
        """Time a wanted setting below home's SMs, above them and above the pick's, where the search has left none."""
        times_us = self._search_among([])
        for own, picked in zip(home, pick, strict=True):
            line = [s for s in self._supervisor.space.candidates[own.op] if wanted(s) and self._is_live(s)]
            fewer = [s for s in line if s.num_sms < own.num_sms]
            more, beyond = ([s for s in line if s.num_sms > one.num_sms] for one in (own, picked))
            for side, aim in ((more, picked.num_sms), (fewer, FEWER * own.num_sms), (beyond, picked.num_sms)):
                if side and times_us.keys().isdisjoint(side):
                    nearest = min(side, key=lambda s: (abs(math.log(s.num_sms / aim)), s.swept != picked.swept))
                    times_us = self._search_among([nearest])
        return times_us

    def _search_among(self, settings: Iterable[Setting]) -> dict[Setting, float]:
        """Add these settings' times to the outcome, whose pick stays. Return all times of settings that still work."""
        found, problem, settings = self._found, self._problem, list(settings)
        assert found.outcome is not None
        times_us = {**found.outcome.times_us, **(self._time_all(settings) if settings else {})}
        times_us = {setting: time_us for setting, time_us in times_us.items() if self._supervisor.usable(setting)}
        found.outcome = dataclasses.replace(found.outcome, times_us=times_us, curve=curve_of(problem, times_us))
        return times_us

    def _time_all(self, settings: list[Setting]) -> Mapping[Setting, float]:
        timer = Fresh(self._supervisor) if self._journal.moved else self._replaying()
        there = dataclasses.replace(self._problem.among(settings), default={}, max_sms=None)
        outcome = search("grid" if there.costly else self._strategy, there, timer)
        if not outcome.finished:
            self._ran_out()
        return outcome.times_us

    def _confirmed(self, pick: Pair) -> Pair | None:
        """Return the pick if it beats the baseline on fresh samples, or else the baseline. None if it fails."""
        found, baseline = self._found, self._baseline
        if not all(map(self._supervisor.usable, pick)):
            return None
        found.challenger, found.confirmation, found.overlap_confirmation = pick, None, None
        if pick == baseline or not self._problem.allows(baseline.num_sms):
            return pick
        self._progress.phase("confirming the winner against the baseline")
        self._reserve(2 * (_SOAK_ROUNDS + 1) * self._pace(pick), restarts=0)
        if self._deepep.search.objective == "overlap":
            found.overlap_confirmation = self._confirm(pick, overlap=True)
        found.confirmation = self._confirm(pick, overlap=False)
        if found.confirmation is None:
            return None
        return pick if self._stands(pick, found.overlap_confirmation or found.confirmation) else baseline

    def _beats_baseline(self, pair: Pair) -> bool:
        verdict = self._confirm(pair, overlap=False)
        return verdict is not None and self._stands(pair, verdict)

    def _stands(self, pair: Pair, verdict: Confirmation) -> bool:
        """Tell whether the verdict is a gain. If time was too short to show one, the tune is unfinished."""
        if not verdict.better and not self._budget.affords(4 * self._supervisor.round_s + self._pool.compile_s(pair)):
            self._ran_out()
        return verdict.better

    def _soak_all(self, winner: Pair, challengers: Sequence[Pair]) -> None:
        """Soak the winner and the finalists on one buffer. Sets the winner, unless it fails."""
        found, supervisor, transport = self._found, self._supervisor, self._pool.target.transport
        baseline = self._baseline
        finalists = [baseline, *challengers] if challengers else []
        self._progress.phase("soaking the winner on a Buffer of training's size")
        self._budget.reserve_s = -math.inf  # the baseline's pace says nothing about the winner's; the deadline holds
        with self._budget.phase("soak"):
            if not transport.forgets_kernels:  # or else a smaller buffer is not worth the compiles
                supervisor.size = self._pool.target.size([s for pair in (winner, *finalists) for s in pair])
            self._pool.open(supervisor.size)
            if (by_rank_us := self._soak(winner, _SOAK_PASSES[1])) is None:
                return
            found.winner, found.by_rank_us = winner, by_rank_us
            soaked = {winner}
            try:
                for pair in sorted(finalists, key=lambda pair: _sms(pair) != _sms(baseline)):  # the others need home
                    if pair == winner or self._soak(pair, _SOAK_PASSES[0]):
                        soaked.add(pair)
            except OutOfTime:
                self._ran_out()
        passed = [pair for pair in finalists if pair in soaked and all(map(supervisor.usable, pair))]  # blame can lag
        home = next((pair for pair in passed[1:] if _sms(pair) == _sms(baseline)), None)
        challengers = [pair for pair in passed[1:] if transport.switches_freely(home or baseline, pair)]
        if challengers and baseline in passed:
            found.finalists, found.home = [baseline, *challengers], home

    def _pace(self, pair: Pair) -> float:
        """Return its time as a share of the baseline's, or 1 where that is unknown."""
        times_us = self._found.outcome.times_us if self._found.outcome else {}
        own_us, default_us = (sum(times_us.get(s, 0) for s in side) for side in (pair, self._baseline))
        return min(own_us / default_us, 1) if default_us else 1

    def _confirm(self, pick: Pair, overlap: bool) -> Confirmation | None:
        winner, baseline = (dict(zip(OPS, pair, strict=True)) for pair in (pick, self._baseline))
        with self._budget.phase("confirm"):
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
                self._found.soaked_us[setting] = estimate(samples.slowest_us)
            rounds = [[round(a + b, 3) for a, b in zip(*rank, strict=True)] for rank in zip(*halves, strict=True)]
            by_rank_us = [old + new for old, new in zip(by_rank_us, rounds, strict=True)] if by_rank_us else rounds
        return by_rank_us
