"""One tune on every rank of a cohort: the lead searches, and the others run its requests."""

import contextlib
import ipaddress
import socket
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from epautotune.cluster.channel import OutOfStep, Relayed, job_store
from epautotune.cluster.hardware import group_backend, total_bytes
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.files import MB
from epautotune.measure.probe import working_bytes
from epautotune.results.cache import Cache, digest_of
from epautotune.space.target import Target
from epautotune.tuning.crew import Crew
from epautotune.tuning.group import Cohort
from epautotune.tuning.journal import discard, open_journal
from epautotune.tuning.progress import open_progress
from epautotune.tuning.result import result_fields
from epautotune.tuning.supervisor import DefaultFailed, Supervisor
from epautotune.tuning.tuner import Tuner
from epautotune.workers.budget import Budget
from epautotune.workers.child import Meeting
from epautotune.workers.pool import NoGpuForChild, Workshop
from epautotune.workers.runners import Executor, InProcess, Isolated
from epautotune.workers.worker import Assignment, Worker


class Tuned(NamedTuple):
    target: Target
    fields: dict[str, Any]  # of the result; without "dispatch" and "combine" when nothing was verified
    stopped: RunError | None
    final: bool  # fit for the cache


class Session(NamedTuple):
    crew: Crew
    worker: Worker | None  # in this process, where its Buffer can go on to training


@contextlib.contextmanager
def open_session(cohort: Cohort, config: Config, token_capacity: int) -> Iterator[Session]:
    """Collective over the cohort. No child outlives the block."""
    if (needed := working_bytes(cohort.target.workload)) > (total := total_bytes(cohort.device)):
        raise InputError(
            f"{config.origin}: timing this workload needs about {needed // MB:,} MB on each rank, which has "
            f"{total // MB:,} MB ({cohort.device.type}). Lower [deepep] num_tokens, or tune on the real GPUs."
        )
    deepep, rank = config.deepep, cohort.group.rank() if cohort.group else 0
    job = Assignment(cohort.target, deepep.search, config.model.expert_width, token_capacity, cohort.device, rank)
    isolated = cohort.target.backend != "torch" if deepep.isolate is None else deepep.isolate
    executor: Executor
    if not isolated:
        # DeepEP holds the GIL while it waits or compiles, which stops the heartbeat.
        cohort.channel.silence_s += deepep.startup_timeout_s
        executor = InProcess(job, cohort.group)
        yield Session(Crew(cohort.channel, executor), executor.worker)
        return
    torch.cuda.empty_cache()  # or the trainer's idle blocks count as used
    with _meeting(cohort, group_backend(cohort.device, deepep.share_gpu)) as meeting:
        executor = Isolated(job, meeting)
        try:
            yield Session(Crew(cohort.channel, executor), None)
        finally:
            executor.kill()


@contextlib.contextmanager
def _meeting(cohort: Cohort, backend: str) -> Iterator[Meeting]:
    """A store that the lead serves. On the job's own, a child's NCCL error would tell the trainers to abort."""
    channel, theirs = cohort.channel, job_store()
    while isinstance(theirs, dist.PrefixStore):
        theirs = theirs.underlying_store
    job_host = theirs.host if isinstance(theirs, dist.TCPStore) else None
    offer = None
    if channel.leads:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # listens on every interface
        one_node = len(set(cohort.nodes.values())) == 1
        offer = "127.0.0.1" if one_node else _own_address(job_host), server.port, uuid.uuid4().hex
    host, port, token = channel.broadcast(offer)
    first_rank = dist.get_global_rank(cohort.group, 0) if cohort.group else 0
    yield Meeting(str(host or job_host), port, f"epautotune/children/{token}/{first_rank}", backend)


def _own_address(job_host: str | None) -> str | None:
    """This host's address on the way to the job's store, as its name need not resolve. None if it is that host."""
    if job_host is None:
        return socket.gethostname()
    try:
        family, _, _, _, address = socket.getaddrinfo(job_host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # picks a route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return socket.gethostname()
    return None if own == address[0] or ipaddress.ip_address(own).is_loopback else str(own)


def lead(session: Session, cohort: Cohort, config: Config, cache: Cache, budget_s: float | None, bar: bool) -> Tuned:
    budget = Budget(budget_s)
    shop = Workshop(session.crew, cohort.target, config, session.worker is None, budget)
    hosts = digest_of(sorted(set(cohort.nodes.values())))
    with (
        open_journal(cache.journal_path(cohort.target.workload.num_tokens), hosts, cache.forced) as journal,
        open_progress(config.deepep.autotune_verbose, bar) as progress,
    ):
        journal.failures.update({trial.setting(trial.op): trial for trial in cache.known_fatal()})
        supervisor = Supervisor(shop, config, journal, budget, cache.remember_fatal)
        found = Tuner(supervisor, config, journal, budget, progress).run()
        if found.stopped and _ends_the_job(found.stopped, shop.isolated):
            raise found.stopped
        with budget.phase("stop"):
            shop.stop(gently=found.winner is not None)
        session.crew.dismiss()
        # With more memory free, a later start could find something better, and the journal spares it the rest.
        final = found.stopped is None and not supervisor.space.short_of_memory
        if final:
            discard(journal)
    fields = result_fields(found, supervisor, journal, config, cohort.nodes, budget.seconds())
    if isinstance(found.stopped, NoGpuForChild):
        found.stopped = RunError(
            f"{found.stopped}. Tune before training, on the same nodes, with `epautotune tune {config.origin} -o "
            "tuned.json`: that fills the cache, and [deepep] result can name the file"
        )
    return Tuned(shop.target, fields, found.stopped, final)


def _ends_the_job(error: RunError, isolated: bool) -> bool:
    """Whether training on the default is out of the question."""
    if isinstance(error, DefaultFailed):
        return error.silent or not isolated
    return isinstance(error, Relayed | OutOfStep)
