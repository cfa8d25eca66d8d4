"""Deciding a cohort's settings: a given result, then the cache, then tuning, then DeepEP's default."""

import dataclasses
import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from epautotune.cluster.hardware import rdma_gbps
from epautotune.config.schema import Config
from epautotune.config.values import ROUTINGS
from epautotune.config.workload import token_capacity
from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.measure.recorded import Recording
from epautotune.results.cache import Cache, cache_key
from epautotune.results.fit import check_fit
from epautotune.results.format import FORMAT, Result, choice_fields, load_result
from epautotune.space.defaults import slot_warnings
from epautotune.space.grid import build_space, untuned_pair
from epautotune.space.sizes import buffer_size
from epautotune.space.target import Target
from epautotune.tuning.group import Cohort

if TYPE_CHECKING:
    from epautotune.tuning.session import Session
    from epautotune.workers.worker import Worker

HOOK_BUDGET_S = 300


class Request(NamedTuple):
    standalone: bool = False  # `epautotune tune`: no training follows, so there is no default to fall back on
    force: bool = False
    token_capacity: int | None = None


class Resolution(NamedTuple):
    result: Result
    path: Path | None  # on the lead: the file that the result came from
    cache: Cache | None  # on the lead
    worker: "Worker | None" = None  # holds a Buffer, after tuning in this process


def decide(cohort: Cohort, config: Config, request: Request) -> Resolution:
    """Collective over the cohort. The lead alone looks at files, so nodes with different disks agree."""
    channel, cache, found, path = cohort.channel, None, None, None
    if channel.leads:
        for warning in slot_warnings(cohort.target, config.deepep):
            logger.warning("%s", warning)
        degree, size = config.parallelism.expert_parallel_degree, cohort.target.workload.num_ranks
        if degree not in (None, size):
            logger.warning("expert_parallel_degree is %d, but the group has %d rank(s), which is used", degree, size)
        cache = Cache(config.deepep, _key(cohort, config), request.force)
        found, path = _look_up(cohort, config, cache)
    if text := channel.broadcast(found and found.to_json()):
        return Resolution(found or Result.model_validate_json(text), path, cache)

    from epautotune.tuning.session import open_session  # late: a cache hit must cost next to nothing

    with open_session(cohort, config, request.token_capacity or token_capacity(config)) as session:
        if cache is None:
            session.crew.follow()
        else:
            found = _tune(session, cohort, config, cache, request)
    text = channel.broadcast(found and found.to_json())
    return Resolution(found or Result.model_validate_json(text), path, cache, session.worker)


def stored_result(cohort: Cohort, config: Config) -> Result | None:
    """Look up what a start would use without tuning, and write nothing. None if it would tune."""
    return _look_up(cohort, config, Cache(config.deepep, _key(cohort, config)))[0]


def _key(cohort: Cohort, config: Config) -> dict[str, Any]:
    routing = config.deepep.search.routing
    if routing not in ROUTINGS and config.deepep.autotune and not config.deepep.result:
        recording = Recording.load(routing)
        recording.routing(cohort.target.workload, 0, routing)  # refuses one of another model
        routing = f"recorded {recording.digest}"
    several_hosts = len(cohort.ranks_per_host) > 1
    topology = {"ranks_per_host": cohort.ranks_per_host, "rdma_gbps": rdma_gbps() if several_hosts else 0}
    return cache_key(cohort.target, cohort.environment, config, topology, routing)


def _look_up(cohort: Cohort, config: Config, cache: Cache) -> tuple[Result | None, Path | None]:
    """No result means: tune."""
    deepep, target = config.deepep, cohort.target
    if deepep.result:
        result = load_result(deepep.result)
        for warning in check_fit(result, target, deepep.result, cohort.environment):
            logger.warning("%s", warning)
        return result.model_copy(update={"source": "file"}), deepep.result
    if not deepep.autotune:
        return untuned_result(cohort, target, config), None
    if entry := cache.load(target):
        return entry.model_copy(update={"source": "cache"}), cache.entry_path
    build_space(target, config)  # refuses a search that leaves nothing to try, before any child starts
    return None, None


def untuned_result(cohort: Cohort, target: Target, config: Config, **fields: Any) -> Result:
    return _result(cohort, target, "default", choice_fields(target, untuned_pair(target, config)) | fields)


def _result(cohort: Cohort, target: Target, source: str, fields: dict[str, Any]) -> Result:
    result = Result.model_validate(
        {
            "format": FORMAT,
            "backend": target.backend,
            "source": source,
            "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "workload": dataclasses.asdict(target.workload),
            "environment": cohort.environment.model_copy(update={"num_nodes": target.num_nodes}),
            **fields,
        }
    )
    return result.model_copy(update={"num_qps_per_rank": buffer_size(target, result.pair).num_qps or None})


def _tune(session: "Session", cohort: Cohort, config: Config, cache: Cache, request: Request) -> Result:
    from epautotune.tuning.session import lead

    budget_s = config.deepep.search.budget_s or (None if request.standalone else HOOK_BUDGET_S)
    target, fields, stopped, final = lead(session, cohort, config, cache, budget_s, bar=request.standalone)
    verified = "dispatch" in fields
    if stopped:
        if config.deepep.on_failure == "raise" or (request.standalone and not verified):
            raise RunError(f"tuning did not finish: {stopped}")
        fallback = "the best verified candidate" if verified else "DeepEP's default"
        logger.warning("tuning did not finish, so %s is used: %s", fallback, stopped)
        fields["notes"].append(f"Tuning did not finish: {stopped}")
    if not verified:
        return untuned_result(cohort, target, config.with_deepep(num_sms=None), **fields)
    result = _result(cohort, target, "tuned", fields | {"key": cache.key})
    if final:
        cache.store(result)
    return result
