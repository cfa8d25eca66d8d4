"""Deciding a tuning group's settings: a given result, then the cache, then tuning, then the baseline."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from epautotune.cluster.placement import rdma_gbps
from epautotune.config.schema import Config
from epautotune.config.values import ROUTINGS
from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.measure.recorded import Recording
from epautotune.results.cache import BAN_DAYS, Cache, cache_key, digest_of, withdraw
from epautotune.results.fit import check_given, with_baseline
from epautotune.results.format import Choice, Result, load_result
from epautotune.search.candidates import build_space
from epautotune.space.settings import OPS, Pair, Setting
from epautotune.transports.protocol import Backend
from epautotune.transports.registry import hints
from epautotune.tuning.group import TuningGroup
from epautotune.tuning.journal import discard, open_journal
from epautotune.tuning.progress import open_progress
from epautotune.tuning.result import build_result
from epautotune.tuning.sharing import SharedTunes
from epautotune.tuning.supervisor import BaselineFailed, Supervisor
from epautotune.tuning.tuner import Findings, Tuner
from epautotune.workers.messages import Failure
from epautotune.workers.pool import WorkerPool

HOOK_BUDGET_S = 300


class Purpose(NamedTuple):
    standalone: bool = False  # `epautotune tune`: no training follows, so there is no baseline to fall back on
    force: bool = False
    builds: bool = False  # this process builds a buffer next, on which cached winners can be checked
    compares: bool = False  # that buffer must also fit the baseline and the default
    lent: Backend | None = None  # on a framework's buffer, which serves for that check instead
    admit: Callable[[Pair], None] | None = None  # raises InputError for settings that this buffer has no room for
    steps: bool = False  # the finalists will take turns in this process
    peers: SharedTunes | None = None  # other groups that decide for themselves, and may have the same shape


class Decision(NamedTuple):
    result: Result
    path: Path | None  # on the lead: the file that the result came from
    cache: Cache | None  # on the lead
    backend: Backend | None = None  # left by tuning or by the check in this process


class _Recheck(NamedTuple):
    """What a tune knows from an entry that cannot be used as it is."""

    entry: Result | None = None  # to be confirmed before anything is searched
    avoided: Sequence[Setting] = ()


def agree_on_baseline(group: TuningGroup, config: Config) -> TuningGroup:
    """Give the group's target its baseline. Collective over the group."""
    target = group.target
    if config.deepep.baseline:
        stated = with_baseline(target, config).baseline if group.channel.leads else None
        knobs = group.channel.broadcast(stated and [setting.knobs for setting in stated])
        pair = Pair(*(target.transport.setting(op, **values) for op, values in zip(OPS, knobs, strict=True)))
        target = dataclasses.replace(target, baseline=pair)
    return dataclasses.replace(group, target=with_baseline(target, config))


def decide(group: TuningGroup, config: Config, purpose: Purpose) -> Decision:
    """Find the settings. Collective over the group. The lead alone reads files, so nodes with different disks agree."""
    cache, result, path, recheck = None, None, None, _Recheck()
    if group.channel.leads:
        cache = open_cache(group, config, purpose.force)
        result, path = look_up(group, config, cache)
        if result and result.source == "cache" and any(recheck := _recheck(group, config, cache, result)):
            result = None
        if result is None and purpose.peers:
            result = purpose.peers.claim(cache, config.deepep.search.budget_s or HOOK_BUDGET_S)
    result = _share(group, result)
    if result is None:
        return _tune(group, config, cache, purpose, recheck)
    if purpose.admit:
        for pair in new_pairs(result, purpose):
            purpose.admit(pair)
    if result.source == "cache" and purpose.builds and (pairs := new_pairs(result, purpose)):
        return _check(group, config, Decision(result, path, cache), purpose, pairs)
    return Decision(result, path, cache)


def new_pairs(result: Result, purpose: Purpose) -> list[Pair]:
    """List what the job may run on this result, besides its baseline."""
    return (result.untried[1:] if purpose.steps else []) or ([] if result.kept_baseline else [result.pair])


def _share(group: TuningGroup, result: Result | None) -> Result | None:
    text = group.channel.broadcast(result and result.to_json())
    return result or (text and Result.model_validate_json(text))


def open_cache(group: TuningGroup, config: Config, force: bool = False) -> Cache:
    routing = config.deepep.search.routing
    if routing not in ROUTINGS and config.deepep.autotune and not config.deepep.result:
        recording = Recording.load(routing)
        recording.routing(group.target.workload, 0, routing)  # refuses one of another model
        routing = f"recorded {recording.digest}"
    topology = {"ranks_per_host": group.ranks_per_host, "rdma_gbps": rdma_gbps() if group.ranks_per_host[1:] else 0}
    return Cache(config.deepep, cache_key(group.target, group.environment, config, topology, routing), force)


def look_up(group: TuningGroup, config: Config, cache: Cache) -> tuple[Result | None, Path | None]:
    """Return what a start uses without tuning, if anything, and the file that holds it. Writes nothing."""
    deepep, target = config.deepep, group.target
    for remark in target.transport.remarks(target, deepep):
        logger.warning("%s", remark)
    for hint in hints(deepep.backend, target.release) if target.room is None else ():
        logger.info("%s", hint)  # not for a framework's buffer, which is the framework's choice
    if (degree := config.parallelism.expert_parallel_degree) not in (None, size := target.workload.num_ranks):
        logger.warning("expert_parallel_degree is %d, but the group has %d rank(s), which is used", degree, size)
    if deepep.result:
        result = load_result(deepep.result)
        for warning in check_given(result, target, deepep, group.environment):
            logger.warning("%s", warning)
        baseline = Choice.of(target, result.pair, {}) if result.source == "default" else result.baseline
        return result.model_copy(update={"source": "file", "baseline": result.baseline or baseline}), deepep.result
    if not deepep.autotune:
        return build_result(group, target, config), None
    for setting, trial in {} if cache.forced else cache.bans(target.transport).items():
        logger.warning(
            "%s is banned for up to %d days (%s %s). `epautotune cache list` shows the bans",
            *(setting, BAN_DAYS, trial.status, trial.cause),
        )
    if entry := cache.load(target):
        return entry.model_copy(update={"source": "cache"}), cache.entry_path
    build_space(target, config)  # refuses a search that leaves nothing to try, before any child starts
    return None, None


def _recheck(group: TuningGroup, config: Config, cache: Cache, entry: Result) -> _Recheck:
    if cache.take_marks():
        withdraw(config.deepep, entry, "a job died while it checked these winners")
        return _Recheck(avoided=[setting for pair in entry.untried[1:] or [entry.pair] for setting in pair])
    then, now = entry.environment.driver if entry.environment else "", group.environment.driver
    if then and now and then != now:
        logger.info("the cached winners were confirmed with driver %s, so they are confirmed again with %s", then, now)
        return _Recheck(entry=entry)
    return _Recheck()


def _check(group: TuningGroup, config: Config, cached: Decision, purpose: Purpose, pairs: list[Pair]) -> Decision:
    """Run one checked round of the cached winners' calls on the buffer that training gets."""
    result, fallback = cached.result, None
    with group.open_pool(config.with_deepep(isolate=False), checking=True, lent=purpose.lent) as pool:
        if cached.cache is None:
            pool.follow()
        else:
            pool.start()
            if (pool.free_bytes or 0) < 0:  # a rank that ran out in the check would leave the others inside DeepEP
                failure = Failure("oom", "too little GPU memory is free")
                fallback = _fall_back(pool, group, config, result, "could not be checked", failure)
            else:
                defaults = pool.target.default(config.deepep) if purpose.compares else ()
                pool.open(pool.target.size(itertools.chain(*pairs, pool.target.untuned(config.deepep), defaults)))
                with cached.cache.checking():
                    failed = next(filter(None, map(pool.check, pairs)), None)
                if failed:
                    fallback = _fall_back(pool, group, config, result, f"{failed[0]} failed its check", failed[1])
            pool.dismiss()
    if fallback := _share(group, fallback):
        return Decision(fallback, None, cached.cache, pool.backend)
    return cached._replace(backend=pool.backend)


def _fall_back(
    pool: WorkerPool, group: TuningGroup, config: Config, entry: Result, what: str, failure: Failure
) -> Result:
    reason = f"{what} ({failure.cause})"
    if failure.kind != "oom":
        withdraw(config.deepep, entry, reason)
        if failed := pool.check(pool.target.untuned(config.deepep)):
            raise BaselineFailed(*failed, stated=pool.target.baseline is not None)
    if config.deepep.on_failure == "raise":
        raise RunError(f"the cached winner {reason}. Start again, which tunes again.")
    return build_result(
        group, pool.target, config, Findings(warnings=[f"The cached winner {reason}, so it is not used."])
    )


def _tune(group: TuningGroup, config: Config, cache: Cache | None, purpose: Purpose, recheck: _Recheck) -> Decision:
    budget_s = config.deepep.search.budget_s or (None if purpose.standalone else HOOK_BUDGET_S)
    result, backend = None, None
    if cache and purpose.peers:
        budget_s = purpose.peers.budget_s
    try:
        if group.measures:
            with group.open_pool(config, budget_s) as pool:
                if cache:
                    result = _lead(pool, group, config, cache, purpose, recheck)
                else:
                    pool.follow()
            backend = pool.backend
    finally:  # after an error too, or the groups next in line would wait out the budget
        if cache and purpose.peers:
            stored = bool(result and result.key) and cache.entry_path.exists()
            purpose.peers.publish(result or build_result(group, group.target, config), stored)
    result = _share(group, result)
    assert result is not None
    return Decision(result, None, cache, backend)


def _lead(
    pool: WorkerPool, group: TuningGroup, config: Config, cache: Cache, purpose: Purpose, recheck: _Recheck
) -> Result:
    """Lead one tune, and store its result if nothing is left to do."""
    transport, hosts = group.target.transport, digest_of(sorted(set(group.nodes.values())))
    with (
        open_journal(cache.journal_path(group.target.workload.num_tokens), transport, hosts, cache.forced) as journal,
        open_progress(config.deepep.autotune_verbose, bar=purpose.standalone) as progress,
    ):
        journal.failures.update(cache.bans(transport))
        supervisor = Supervisor(pool, config, journal, cache.ban)
        for setting in recheck.avoided:
            supervisor.skipped[setting] = "not tried at this start, as the last job died while it checked it"
        tuner = Tuner(supervisor, config, progress)
        found = tuner.run(recheck.entry.pair, recheck.entry.untried) if recheck.entry else tuner.run()
        # Training on the baseline is out of the question if it gives wrong output, or has failed in this process.
        if isinstance(stopped := found.stopped, BaselineFailed) and (stopped.silent or not pool.isolated):
            raise stopped
        pool.dismiss()
        result = build_result(group, pool.target, config, found, cache.key)
        if recheck.entry and found.winner == recheck.entry.pair and found.outcome is None:
            result = result.model_copy(update={"trials": recheck.entry.trials, "sm_curve": recheck.entry.sm_curve})
        elif recheck.entry and found.outcome:
            withdraw(config.deepep, recheck.entry, "its winners did not stand a fresh confirmation")
        if found.final and not recheck.avoided:
            cache.store(result)
            discard(journal)
    if stopped:
        if config.deepep.on_failure == "raise" or (purpose.standalone and not found.winner):
            raise RunError(f"tuning did not finish: {stopped}")
        fallback = "the best verified candidate" if found.winner else "the baseline"
        logger.warning("tuning did not finish, so %s is used: %s", fallback, stopped)
    return result
