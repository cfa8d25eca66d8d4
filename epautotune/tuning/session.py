"""A tuning group's way to its settings: a given result, then the cache, then tuning, then the baseline.

`setup`, the switch and the commands all go through a `Session`. Its methods are collective over the group unless they
say otherwise. The lead alone reads files, so nodes with different disks agree.
"""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Notices, Orders
from epautotune.cluster.guest import SHARE_OF_TIMEOUT, heartbeat_s, spare_s
from epautotune.cluster.placement import rdma_gbps
from epautotune.cluster.processes import STARTED
from epautotune.config.schema import Config, assumed_tokens, how_to_state, remarks
from epautotune.config.values import ROUTINGS
from epautotune.errors import RunError
from epautotune.files import MB
from epautotune.log import logger
from epautotune.measure.routing import Recording
from epautotune.reports.report import counted
from epautotune.results.cache import BAN_DAYS, Cache, cache_key, digest_of, withdraw
from epautotune.results.fit import check_given
from epautotune.results.format import FORMAT, Choice, Environment, Gain, RankTimes, Result, load_result, noise_warnings
from epautotune.results.summary import verdict
from epautotune.search.problem import build_space, edges, pick_of
from epautotune.search.strategies import HOOK_BUDGET_S
from epautotune.space.settings import OPS, Pair, Setting
from epautotune.space.target import Target
from epautotune.transports.protocol import Backend
from epautotune.transports.registry import hints
from epautotune.tuning.deaths import MARK, MOST_DEATHS, start_name, suspects
from epautotune.tuning.group import TuningGroup
from epautotune.tuning.supervisor import BaselineFailed, Supervisor, discard, open_journal
from epautotune.tuning.tuner import Findings, Tuner, open_progress, pair_of
from epautotune.workers.pool import WorkerPool
from epautotune.workers.worker import Failure

FAR_OFF = 4  # times as many tokens, for which it is worth tuning again
_POLL_S, _GRACE_S = 0.2, 20
_SPANS = "spans"  # an entry for each tune's start and latest end, and another with its real end


def shape_digest(key: dict[str, Any]) -> str:
    """Name a cache key's shape. Groups that happen to begin with other token counts still share a tune."""
    return digest_of({name: value for name, value in key.items() if name != "num_tokens"})


def timeout_s(group: dist.ProcessGroup, device: torch.device) -> float:
    """Return the shortest time for which this rank's process groups and heartbeats let a peer wait."""
    timeouts: list[timedelta] = []
    for one in {group, *dist.distributed_c10d._world.pg_map}:
        backends = (one._get_backend(kind) for kind in one._device_types if kind.type in (device.type, "cpu"))
        timeouts += [options._timeout for backend in backends if (options := getattr(backend, "options", None))]
    return min(min(timeouts, default=dist.constants.default_pg_timeout).total_seconds(), heartbeat_s())


def _covered_s(spans: Iterable[tuple[float, float]], since: float, until: float) -> float:
    """Return for how long between two moments at least one span lasted."""
    covered_s = 0.0
    for start, end in sorted(spans):
        start, end = max(start, since), min(end, until)
        covered_s, since = covered_s + max(end - start, 0), max(since, end)
    return covered_s


class SharedTunes:
    """How groups that start one by one, as pipeline stages do, share a tune and the time that it may take.

    A group's lead gets another group's result, or else the turn and a budget of its own. They meet only in the job's
    store, and a group waits only for one that is tuning already, so no order can deadlock.
    """

    def __init__(self, timeout_s: float) -> None:
        self.notices, self._timeout_s = Notices("shared"), timeout_s
        self.budget_s = 0.0
        self.claimed = False

    def claim(self, cache: Cache, budget_s: float) -> Result | None:
        """Wait for the group that is tuning this shape, if there is one. None if it falls to this group."""
        self._name, self._tokens = shape_digest(cache.key), cache.key["num_tokens"]
        rank = dist.get_rank()  # a turn in this rank's own name is from before a restart
        while True:
            theirs = (seen := self.notices.read(self._name)) or {}
            if theirs.get("rank", rank) != rank and time.time() < theirs["since"] + theirs["budget_s"] + _GRACE_S:
                time.sleep(_POLL_S)
            # What is older than this process was left by an attempt that torchrun has restarted.
            elif "result" not in theirs or theirs["since"] < STARTED or self._tokens >= FAR_OFF * theirs["tokens"]:
                self._start = time.time()
                self.budget_s = max(min(budget_s, self._left_s(self._start)), 1e-3)
                if self.notices.swap(self._name, seen, {"rank": rank, "since": self._start, "budget_s": self.budget_s}):
                    self.claimed = True
                    self.notices.append(_SPANS, [self._start, self._start + self.budget_s])
                    return None
            else:
                result = Result.model_validate_json(theirs["result"])
                if theirs["stored"] and not cache.entry_path.exists():  # another disk, or another token count
                    cache.store(result.model_copy(update={"key": cache.key}))
                return result

    def publish(self, result: Result, stored: bool) -> None:
        """End this group's turn. `stored` says that the result is fit for the cache."""
        brief = result.model_copy(update={"trials": [], "ranks": []}).to_json()
        self.notices.append(_SPANS, [self._start, now := time.time()])
        self.notices.post(self._name, {"since": now, "tokens": self._tokens, "stored": stored, "result": brief})

    def _left_s(self, now: float) -> float:
        """Stages of different shapes tune one after another, while a rank of the last one waits for them all."""
        spans = dict(self.notices.entries(_SPANS))
        return SHARE_OF_TIMEOUT * self._timeout_s - _covered_s(spans.items(), max(now - self._timeout_s, STARTED), now)


class Session:
    """One start of one tuning group. `peers` are groups that start by themselves, and may have the same shape."""

    def __init__(
        self, group: TuningGroup, config: Config, force: bool = False, peers: SharedTunes | None = None
    ) -> None:
        self.group, self.config, self._force, self._peers = group, config, force, peers
        self.backend: Backend | None = None  # our own in this process, as a tune or a check may leave one
        self._path: Path | None = None  # on the lead: the file that the result came from
        self._unconfirmed: Result | None = None  # an entry to be confirmed before anything is searched
        self._avoided: Sequence[Setting] = ()
        self.start = ""  # the name of this start, in a job that tunes
        self.announced = False

    @functools.cached_property
    def cache(self) -> Cache | None:
        """The files of this group's key, on the lead."""
        if not self.group.channel.leads:
            return None
        group, deepep, routing = self.group, self.config.deepep, self.config.deepep.search.routing
        if routing not in ROUTINGS and deepep.autotune and not deepep.result:
            recording = Recording.load(routing)
            recording.routing(group.target.workload, 0, routing)  # refuses one of another model
            routing = f"recorded {recording.digest}"
        hosts = group.ranks_per_host
        topology = {"ranks_per_host": hosts, "rdma_gbps": rdma_gbps() if hosts[1:] else 0}
        return Cache(deepep, cache_key(group.target, group.environment, self.config, topology, routing), self._force)

    def untouched(self) -> Result | None:
        """Return the job's own settings if its earlier starts keep dying on ours, and leave a mark of this one."""
        deepep, channel, found = self.config.deepep, self.group.channel, None
        if not deepep.autotune or deepep.result or deepep.share_gpu:
            return None
        if cache := self.cache:
            own = cache.starts / start_name()
            with contextlib.suppress(OSError):
                own.parent.mkdir(parents=True, exist_ok=True)
            deaths = suspects(cache, own)
            found = str(own), MARK.suspect or (deaths[0] if len(deaths) >= MOST_DEATHS else "")
        folder, MARK.suspect = channel.broadcast(found)
        self.start = Path(folder).name
        MARK.open(Path(folder, str(channel.rank)))
        if not MARK.suspect:
            return None
        warning = (
            f"Two starts of this job died on settings of epautotune's, so it runs on its own for up to {BAN_DAYS} "
            f"days. The suspect is {MARK.suspect}. `epautotune cache list` shows the deaths, and `remove` lifts them."
        )
        findings = Findings(warnings=[warning])
        return self._share(build_result(self.group, self.group.target, self.config, findings) if cache else None)

    def find(self, known: Result | None = None) -> Result | None:
        """Return what needs no tuning, if anything. `known` is this process's own result, which may be in no file."""
        result = None
        if cache := self.cache:
            result = known if known and cache.serves(known, self.group.target) else self.look_up()
            if result and result.source == "cache" and not self._is_trusted(cache, result):
                result = None
            if result is None and self._peers:
                result = self._peers.claim(cache, self._start_budget_s())
        return self._share(result)

    def look_up(self) -> Result | None:
        """On the lead alone: return what a start uses without tuning, if anything. Writes nothing."""
        config, deepep, target, cache = self.config, self.config.deepep, self.group.target, self.cache
        assert cache is not None
        for remark in target.transport.remarks(target, deepep):
            logger.warning("%s", remark)
        for hint in hints(deepep.backend, target.release) if target.room is None else ():
            logger.info("%s", hint)  # not for a framework's buffer, which is the framework's choice
        if (degree := config.parallelism.expert_parallel_degree) not in (None, size := target.workload.num_ranks):
            logger.warning("expert_parallel_degree is %d, but the group has %d rank(s), which is used", degree, size)
        if deepep.result:
            result, self._path = load_result(deepep.result), deepep.result
            for warning in check_given(result, target, deepep, self.group.environment):
                logger.warning("%s", warning)
            baseline = Choice.of(target, result.pair, {}) if result.source == "default" else result.baseline
            return result.model_copy(update={"source": "file", "baseline": result.baseline or baseline})
        if not deepep.autotune:
            return build_result(self.group, target, config)
        for setting, trial in {} if cache.forced else cache.bans(target.transport).items():
            logger.warning(
                "%s is banned for up to %d days (%s %s). `epautotune cache list` shows the bans",
                *(setting, BAN_DAYS, trial.status, trial.cause),
            )
        if entry := cache.load(target):
            self._path = cache.entry_path
            # This start's steps will be saved with the entry, and they run under this start's variables.
            then, now = entry.environment or Environment(), self.group.environment.variables
            notes = ["Its transfers were timed under other variables."] * (then.variables not in (None, now))
            here = then.model_copy(update={"variables": now})
            return entry.model_copy(update={"source": "cache", "environment": here, "notes": entry.notes + notes})
        build_space(target, config)  # refuses a search that leaves nothing to try, before any child starts
        return None

    def _is_trusted(self, cache: Cache, entry: Result) -> bool:
        then, now = entry.environment.driver if entry.environment else "", self.group.environment.driver
        if cache.take_marks():
            withdraw(self.config.deepep, entry, "a job died while it checked these winners")
            self._avoided = [setting for pair in entry.untried[1:] or [entry.pair] for setting in pair]
        elif then and now and then != now:
            logger.info(
                "the cached winners were confirmed with driver %s, so they are confirmed again with %s", then, now
            )
            self._unconfirmed = entry
        return not (self._avoided or self._unconfirmed)

    def _share(self, result: Result | None) -> Result | None:
        text = self.group.channel.broadcast(result and result.to_json())
        return result or (text and Result.model_validate_json(text))

    def check(self, result: Result, pairs: Sequence[Pair], lent: Backend | None = None, child: bool = False) -> Result:
        """Run one checked round of cached settings' calls, and return the result or else the baseline.

        That is done in this process, on a framework's `lent` buffer or on one that is kept, unless a `child` is asked.
        """
        if result.source != "cache" or not pairs:
            return result
        config, fallback = self.config if child else self.config.with_deepep(isolate=False), None
        with self.group.open_pool(config, checking=True, lent=lent) as pool:
            if self.cache is None:
                pool.follow()
            else:
                pool.start()
                if (pool.free_bytes or 0) < 0:  # a rank that ran out in the check would leave the others inside DeepEP
                    failure = Failure("oom", "too little GPU memory is free")
                    fallback = self._fall_back(pool, result, "could not be checked", failure)
                else:
                    later = *result.untried, pool.target.untuned(config.deepep)
                    pool.open(pool.target.size(itertools.chain(*pairs, *later)))
                    with self.cache.checking():
                        failed = next(filter(None, map(pool.check, pairs)), None)
                    if failed:
                        fallback = self._fall_back(pool, result, f"{failed[0]} failed its check", failed[1])
                if pool.isolated:
                    pool.stop(gently=not fallback)
                pool.dismiss()
        self.backend = None if lent else pool.backend
        return self._share(fallback) or result

    def _fall_back(self, pool: WorkerPool, entry: Result, what: str, failure: Failure) -> Result:
        config, reason, self._path = self.config, f"{what} ({failure.cause})", None
        if failure.kind != "oom":
            withdraw(config.deepep, entry, reason)
            if not pool.isolated and (failed := pool.check(pool.target.untuned(config.deepep))):
                if failure.kind != "wrong":  # which has taken the device's context with it
                    raise RunError(f"the cached winner {reason}. Start again: it is withdrawn, and will not be used.")
                raise BaselineFailed(*failed, stated=pool.target.baseline is not None)
        if config.deepep.on_failure == "raise":
            raise RunError(f"the cached winner {reason}. Start again, which tunes again.")
        warnings = [f"The cached winner {reason}, so it is not used."]
        return build_result(self.group, pool.target, config, Findings(warnings=warnings))

    def tune(self, standalone: bool = False) -> Result:
        """Search. `standalone` says that no training follows, so there is no hurry and no baseline to fall back on."""
        group, cache, result, self._path = self.group, self.cache, None, None
        peers = self._peers if cache else None
        budget_s = self.config.deepep.search.budget_s if standalone else self._start_budget_s()
        try:
            if group.measures:
                with group.open_pool(self.config, peers.budget_s if peers else budget_s) as pool:
                    if cache:
                        result = self._lead(pool, cache, standalone)
                    else:
                        pool.follow()
                self.backend = pool.backend
        finally:  # after an error too, or the groups next in line would wait out the budget
            if cache and peers:
                stored = bool(result and result.key) and cache.entry_path.exists()
                peers.publish(result or build_result(group, group.target, self.config), stored)
        result = self._share(result)
        assert result is not None
        return result

    def _start_budget_s(self) -> float:
        return min(self.config.deepep.search.budget_s or HOOK_BUDGET_S, spare_s())

    def _lead(self, pool: WorkerPool, cache: Cache, standalone: bool) -> Result:
        """Lead one tune, and store its result if nothing is left to do."""
        group, config, entry = self.group, self.config, self._unconfirmed
        transport, hosts = group.target.transport, digest_of(sorted(set(group.nodes.values())))
        path = cache.journal_path(group.target.workload.num_tokens)
        with (
            open_journal(path, transport, hosts, cache.forced) as journal,
            open_progress(config.deepep.autotune_verbose, bar=standalone) as progress,
        ):
            journal.failures.update(cache.bans(transport))
            supervisor = Supervisor(pool, config, journal, cache.ban)
            for setting in self._avoided:
                supervisor.skipped[setting] = "not tried at this start, as the last job died while it checked it"
            tuner = Tuner(supervisor, config, progress)
            found = tuner.run(entry.pair, entry.untried) if entry else tuner.run()
            # Training on the baseline is out of the question if it gives wrong output, or has failed in this process.
            if isinstance(stopped := found.stopped, BaselineFailed) and (stopped.silent or not pool.isolated):
                raise stopped
            pool.dismiss()
            result = build_result(group, pool.target, config, found, cache.key)
            if entry and found.winner == entry.pair and found.outcome is None:
                result = result.model_copy(update={"trials": entry.trials, "sm_curve": entry.sm_curve})
            elif entry and found.outcome:
                withdraw(config.deepep, entry, "its winners did not stand a fresh confirmation")
            if found.final and not self._avoided:
                cache.store(result)
                discard(journal)
        if stopped:
            if config.deepep.on_failure == "raise" or (standalone and not found.winner):
                raise RunError(f"tuning did not finish: {stopped}")
            fallback = "the best verified candidate" if found.winner else "the baseline"
            logger.warning("tuning did not finish, so %s is used: %s", fallback, stopped)
        return result

    def for_steps(self, result: Result) -> Result | None:
        """Return the result with the finalists that the guard chooses from, or None if it is to be applied as it is.

        Any rank may call this alone.
        """
        search, baseline = self.config.deepep.search, result.reference
        if search.objective != "step" or result.source == "file" or baseline is None:
            return None
        if result.finalists:
            return result
        if result.kept_baseline or baseline.pair.num_sms > (search.max_sms or baseline.pair.num_sms):
            return None  # the user's own cap on SMs rules home out
        # It was tuned for transfers alone, or was cut short.
        usable = result.transport.switches_freely(baseline.pair, result.pair)
        pick = Choice.of(self.group.target, result.pair, {}).model_copy(update={"time_us": result.time_us})
        at_home = [setting.num_sms for setting in result.pair] == [setting.num_sms for setting in baseline.pair]
        finalists = [baseline, pick] if usable or at_home else [baseline]
        return result.model_copy(update={"finalists": finalists, "home": pick if at_home else None})

    def new_pairs(self, result: Result, guarded: bool) -> list[Pair]:
        """List what must be checked before step 1. Of finalists that compile, all but home are left to a `Warmup`."""
        if not (tuned := self.for_steps(result) if guarded else None):
            return [] if result.kept_baseline else [result.pair]
        home = [tuned.home.pair] if tuned.home else []
        return home if tuned.transport.compiles else tuned.untried[1:]

    def backend_in_use(self) -> Backend | None:
        """Return a back end on the buffer that the job's calls use, unless that is gone. Any rank may call this."""
        group = self.group
        if group.buffer is None:
            return self.backend
        return (buffer := group.buffer()) and group.target.transport.backend.borrow(group.target, buffer, group.device)

    @property
    def expert_ranks(self) -> list[int]:
        """The ranks of this rank's expert-parallel group."""
        group = self.group
        return dist.get_process_group_ranks(group.process_group) if group.process_group else [group.channel.rank]

    def orders(self) -> Orders:
        """Return the line from that group's first rank to the group. Waits for nobody."""
        return self.group.channel.orders(self.expert_ranks)

    def save(self, result: Result) -> Path | None:
        """On the lead alone: keep a result where the user asked for it, or else in the cache."""
        assert self.cache is not None
        result = result.model_copy(update={"num_qps_per_rank": self.group.target.size(result.pair).num_qps or None})
        return self.cache.save_latest(result, self.config.deepep.save_to if self.group.first else None)

    def announce(self, result: Result, guarded: Result | None = None) -> None:
        """On the lead: save the result and log it. `guarded` has the finalists that will take turns."""
        if self.cache is None:
            return
        deepep, path, self.announced = self.config.deepep, self._path, True
        if deepep.share_gpu:
            logger.warning("ranks share one GPU, so this run checks correctness only and its timings mean nothing")
        if (asked := deepep.save_to if self.group.first else None) or (path is None and not deepep.share_gpu):
            path = self.cache.save_latest(result, asked)
        for warning in result.warnings:
            logger.warning("%s", warning)
        where = path or "not saved"
        logger.info(
            "source=%s backend=%s: %s. %s (%s)", result.source, result.backend, result.pair, verdict(result), where
        )
        if guarded and guarded.finalists[1:]:
            counts = ", ".join(map(str, sorted({pair.num_sms for pair in guarded.untried})))
            own = guarded.finalists[0].pair.sms_text
            logger.info("trying %s SMs in the job's own steps. It stays on %s unless they show a gain", counts, own)

    def announce_sizes(self, own_group: bool = False) -> None:
        """On the first lead: log the sizes that are defaults. `own_group` says that the caller chose the ranks."""
        group, config = self.group, self.config
        if not (group.first and group.channel.leads):
            return
        for remark in remarks(config):
            logger.warning("%s: %s", config.origin, remark)
        all_ranks = not (own_group or config.parallelism.expert_parallel_degree)
        if advice := how_to_state(config, all_ranks):
            ranks = all_ranks and f"an expert-parallel group of {counted(group.target.workload.num_ranks, 'rank')}"
            sizes = " and ".join(size for size in (ranks, assumed_tokens(config)) if size)
            logger.info("%s: assumed %s. %s", config.origin, sizes, advice)


def build_result(
    group: TuningGroup, target: Target, config: Config, found: Findings | None = None, key: dict[str, Any] | None = None
) -> Result:
    """Describe the settings that the job gets: the winner in `found`, or else its baseline."""
    found, baseline = found or Findings(), target.untuned(config.deepep)
    pair, test = found.winner or baseline, found.confirmation
    confirmed_us, overlap_us, gain = found.soaked_us | found.times_us, dict(found.overlap_us), None
    if found.overlap_confirmation and found.overlap_confirmation.rounds:
        overlap_us.setdefault(baseline, sum(found.overlap_confirmation.default_us.values()))
    if found.winner and found.challenger and test and test.rounds:
        for side, by_op in ((found.challenger, test.winner_us), (baseline, test.default_us)):
            confirmed_us |= {setting: by_op[setting.op] for setting in side}
        gain = Gain(value=test.gain, low=test.low, high=test.high, rounds=test.rounds) if pair != baseline else None
    ranks = [
        RankTimes(rank=rank, host=host, samples_us=samples_us)
        for (rank, host), samples_us in zip(group.nodes.items(), found.by_rank_us, strict=False)
    ]
    warnings = [*found.warnings, *_inconclusive(found), *noise_warnings(ranks)]
    unfinished = [f"Tuning did not finish: {found.stopped}"] if found.stopped else []
    curve = found.outcome.curve if found.outcome and found.winner else ()
    observed = {} if group.routing is None else {"routing": "observed"}

    def timed(side: Pair, times_us: dict[Setting, float]) -> Choice:
        return Choice.of(target, side, times_us if found.winner else {}, overlap_us.get(side))

    return Result(
        **dict(timed(pair, confirmed_us)),
        format=FORMAT,
        backend=target.transport.name,
        source="tuned" if found.winner else "default",
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        workload=target.workload,
        environment=group.environment.model_copy(update={"num_nodes": target.num_nodes}),
        options=dict(target.options) or None,
        num_qps_per_rank=target.size(pair).num_qps or None,
        default=timed(target.default(config.deepep), confirmed_us) if found.winner else None,
        baseline=timed(baseline, confirmed_us),
        baseline_source=group.baseline_source if target.baseline else "default",
        gain=gain,
        traffic=found.traffic,
        tuning=found.tuning and found.tuning.model_copy(update=observed),
        notes=[*warnings, *found.notes, *_notes(found, target), *unfinished],
        warnings=warnings,
        sm_curve=[timed(pair_of(point), found.times_us) for point in curve],
        finalists=[timed(finalist, confirmed_us) for finalist in found.finalists if found.winner],
        home=timed(found.home, confirmed_us) if found.winner and found.home else None,
        ranks=ranks,
        trials=found.trials,
        key=key if found.winner else None,
    )


def _inconclusive(found: Findings) -> list[str]:
    verdict = found.overlap_confirmation or found.confirmation
    if not found.winner or not verdict or verdict.better or found.finalists:
        return []
    saved = f"saved {verdict.gain:.1%}, which is within noise" if verdict.gain > 0 else "was no faster"
    return [f"Timed again beside the baseline, the search's pick ({found.challenger}) {saved}."]


def _notes(found: Findings, target: Target) -> list[str]:
    problem, outcome, notes = found.problem, found.outcome, []
    if not (found.winner and problem and outcome):
        return []
    if (test := found.overlap_confirmation) and test.better:
        notes.append(
            f"With expert GEMMs beside the calls, the winner takes {test.gain:.1%} ({test.low:.1%} to {test.high:.1%}) "
            "less time than the baseline. That decided, not the transfer time."
        )
    if found.winner != Pair(*problem.default.values()):
        notes += edges(problem, dict(zip(OPS, found.winner, strict=True)), target.transport.search_key)
    best = pick_of(dataclasses.replace(problem, max_sms=None), outcome.times_us)
    if found.finalists:  # which reach beyond the cap, and of which the steps may choose another
        return [f"For the transfer pick: {note}" for note in notes]
    if best and outcome.pick and not problem.allows(best.num_sms) and best.time_us < outcome.pick.time_us:
        extra_mb = (target.size(pair_of(best)).total_bytes - target.size(found.winner).total_bytes) / MB
        notes.append(
            f"If nothing overlaps with the transfers, [deepep.search] max_sms = {best.num_sms} would take about "
            f"{1 - best.time_us / outcome.pick.time_us:.0%} off their time"
            + (f", for {extra_mb:,.0f} MB more Buffer." if extra_mb > 0 else ".")
        )
    elif problem.costly and outcome.pick and (fewer := [p for p in outcome.curve if p.num_sms < outcome.pick.num_sms]):
        more = [s.num_sms for op in OPS for s in problem.candidates[op] if s.num_sms > outcome.pick.num_sms]
        if more and not problem.allows(min(more)) and outcome.pick.time_us < fewer[-1].time_us:
            notes.append(
                f"Transfers were still getting faster at {outcome.pick.num_sms} SMs. If nothing overlaps with them, "
                "raise [deepep.search] max_sms to have more tried."
            )
    return notes
