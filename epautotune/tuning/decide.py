"""Deciding a tuning group's settings: a given result, then the cache, then tuning, then DeepEP's default."""

from pathlib import Path
from typing import NamedTuple

from epautotune.cluster.hardware import rdma_gbps
from epautotune.config.schema import Config
from epautotune.config.values import ROUTINGS
from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.measure.recorded import Recording
from epautotune.results.cache import Cache, cache_key, digest_of
from epautotune.results.fit import check_fit
from epautotune.results.format import Result, load_result
from epautotune.space.grid import build_space, untuned_pair
from epautotune.transports.protocol import Backend
from epautotune.tuning.group import TuningGroup
from epautotune.tuning.journal import discard, open_journal
from epautotune.tuning.progress import open_progress
from epautotune.tuning.result import build_result
from epautotune.tuning.supervisor import DefaultFailed, Supervisor
from epautotune.tuning.tuner import Tuner
from epautotune.workers.pool import WorkerPool

HOOK_BUDGET_S = 300


class Purpose(NamedTuple):
    standalone: bool = False  # `epautotune tune`: no training follows, so there is no default to fall back on
    force: bool = False


class Decision(NamedTuple):
    result: Result
    path: Path | None  # on the lead: the file that the result came from
    cache: Cache | None  # on the lead
    backend: Backend | None = None  # left by tuning in this process


def decide(group: TuningGroup, config: Config, purpose: Purpose) -> Decision:
    """Find the settings. Collective over the group. The lead alone reads files, so nodes with different disks agree."""
    cache, result, path = None, None, None
    if group.channel.leads:
        cache = open_cache(group, config, purpose.force)
        result, path = look_up(group, config, cache)
    if result := _share(group, result):
        return Decision(result, path, cache)
    budget_s = config.deepep.search.budget_s or (None if purpose.standalone else HOOK_BUDGET_S)
    with group.open_pool(config, budget_s) as pool:
        if cache:
            result = _tune(pool, group, config, cache, purpose)
        else:
            pool.follow()
    result = _share(group, result)
    assert result is not None
    return Decision(result, None, cache, pool.backend)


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
    if (degree := config.parallelism.expert_parallel_degree) not in (None, size := target.workload.num_ranks):
        logger.warning("expert_parallel_degree is %d, but the group has %d rank(s), which is used", degree, size)
    if deepep.result:
        result = load_result(deepep.result)
        for warning in check_fit(result, target, deepep.result, group.environment):
            logger.warning("%s", warning)
        return result.model_copy(update={"source": "file"}), deepep.result
    if not deepep.autotune:
        return build_result(group, target, untuned_pair(target, config)), None
    if entry := cache.load(target):
        return entry.model_copy(update={"source": "cache"}), cache.entry_path
    build_space(target, config)  # refuses a search that leaves nothing to try, before any child starts
    return None, None


def _tune(pool: WorkerPool, group: TuningGroup, config: Config, cache: Cache, purpose: Purpose) -> Result:
    """Lead one tune, and store its result if nothing is left to do."""
    transport, hosts = group.target.transport, digest_of(sorted(set(group.nodes.values())))
    with (
        open_journal(cache.journal_path(group.target.workload.num_tokens), transport, hosts, cache.forced) as journal,
        open_progress(config.deepep.autotune_verbose, bar=purpose.standalone) as progress,
    ):
        journal.failures.update(cache.known_fatal(transport))
        found = Tuner(Supervisor(pool, config, journal, cache.remember_fatal), config, progress).run()
        stopped = found.stopped
        # Training on the default is out of the question if it gives wrong output, or has failed in this process.
        if isinstance(stopped, DefaultFailed) and (stopped.silent or not pool.isolated):
            raise stopped
        pool.dismiss()
        if found.final:
            discard(journal)
    if stopped:
        if config.deepep.on_failure == "raise" or (purpose.standalone and not found.winner):
            raise RunError(f"tuning did not finish: {stopped}")
        fallback = "the best verified candidate" if found.winner else "DeepEP's default"
        logger.warning("tuning did not finish, so %s is used: %s", fallback, stopped)
    result = build_result(group, pool.target, found.winner or pool.target.default(config.deepep), found, cache.key)
    if found.final:
        cache.store(result)
    return result
