"""`doctor`'s checks of a running job: where its ranks are, and one verified round trip."""

import contextlib
import math
import operator
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import torch

from epautotune.bench.withdrawal import withdraw_winners
from epautotune.cluster.channel import open_channel
from epautotune.cluster.hardware import driver_version, gpu_id, gpu_of
from epautotune.cluster.job import expert_group
from epautotune.cluster.launch import Job
from epautotune.cluster.placement import node_name, sharing_gpus
from epautotune.config.schema import Config, is_disabled
from epautotune.reports.fabric import find_stragglers, gigabytes_per_s
from epautotune.reports.report import counted, duration, listed, rate
from epautotune.results.format import RankTimes, Result
from epautotune.space.settings import Setting
from epautotune.transports.checks import Finding, error, ok, warning
from epautotune.tuning.group import TuningGroup, agree_on_baseline, form_group
from epautotune.tuning.session import Session
from epautotune.workers.pool import WorkerPool
from epautotune.workers.worker import Failure

ROUNDS = 8
_REMEDY = "Look the message up in docs/troubleshooting.md, and check the findings above."
_REMEDIES = {  # by whether tuned settings are to blame
    False: "Do not train on this installation. Run DeepEP's own tests on these nodes, and build it again.",
    True: "Do not train with these settings. Run `epautotune tune --force`, as the baseline passed.",
}
_SOURCES = {"file": "the given result", "cache": "the cached winners", "default": "untuned settings"}


class RankInfo(NamedTuple):
    host: str
    gpu: str  # its id, or nothing where ranks may share one
    software: str


def check_placement(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    hosts: dict[str, list[int]] = defaultdict(list)
    for rank, info in enumerate(infos):
        hosts[info.host].append(rank)
    if scattered := [host for host, ranks in hosts.items() if ranks[-1] - ranks[0] >= len(ranks)]:
        remedy = "Start with torchrun, or with srun --distribution=block, so that groups stay on their nodes."
        yield warning("Placement", f"the ranks on {scattered[0]} are not consecutive", remedy)
    elif len({len(ranks) for ranks in hosts.values()}) > 1:
        counts = listed(f"{len(ranks)} on {host}" for host, ranks in hosts.items())
        yield warning("Placement", f"nodes differ in their ranks: {counts}", "Pass --ntasks-per-node to srun.")
    else:
        yield ok("Placement", f"{counted(len(hosts), 'node')} x {counted(len(infos) // len(hosts), 'rank')}")
    if shared := sharing_gpus({rank: info.gpu and f"{info.host} {info.gpu}" for rank, info in enumerate(infos)}):
        yield error("Placement", f"ranks {listed(shared)} share GPUs", "Start one rank for each GPU of a node.")
    if odd := next((info for info in infos if info.software != infos[0].software), None):
        text = f"{infos[0].host} has {infos[0].software}, but {odd.host} has {odd.software}"
        yield warning("Placement", text, "Use the same GPUs and software on every node.")


def placement_findings(config: Config, job: Job) -> list[Finding]:
    """Check where the ranks are. The findings are on rank 0."""
    software = [gpu_of(job.device).name, f"torch {torch.__version__}", driver_version(job.device)]
    gpu = "" if config.deepep.share_gpu else gpu_id(job.device)
    info = RankInfo(node_name(), gpu, ", ".join(filter(None, software)))
    with open_channel() as channel:
        infos = channel.all_gather(info)  # holds the others back, whose failure could end rank 0 before it has printed
    return list(check_placement([RankInfo(*theirs) for theirs in infos])) if channel.leads else []


@contextlib.contextmanager
def _killed_after(limit_s: float) -> Iterator[None]:
    """Have the kernel end this process at the limit, as a transport's start-up can hang while holding the GIL."""
    handler = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(min(math.ceil(limit_s), 2**31 - 1))
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)


def round_trip_findings(config: Config, job: Job) -> list[Finding]:
    """Run the four calls as tuning does, with the settings that the job would use. The findings are on rank 0."""
    findings = []
    if is_disabled():
        config = config.with_deepep(autotune=False, result=None)
    with open_channel() as channel:
        group = form_group(channel, config, expert_group(config), job.device, everyone=True)
        assert group is not None
        session = Session(group := agree_on_baseline(group, config), config)
        session.announce_sizes()
        stored = session.look_up() if group.channel.leads else None
        with group.open_pool(config) as pool, contextlib.ExitStack() as stack:
            if not pool.isolated:
                stack.enter_context(_killed_after(config.deepep.startup_timeout_s))
            if group.channel.leads:
                findings = _round_trip(pool, group, config, stored)
                pool.stop(gently=findings[0].level == "ok")
                pool.dismiss()
            else:
                pool.follow()
        gathered = channel.gather(findings)
    return [Finding(*finding) for theirs in gathered for finding in theirs]


def _round_trip(pool: WorkerPool, group: TuningGroup, config: Config, stored: Result | None) -> list[Finding]:
    pool.start()
    chosen = stored.pair if stored and stored.source != "default" else None
    pool.open(pool.target.size([*(chosen or ()), *pool.target.untuned(config.deepep)]))
    pair = chosen or pool.target.untuned(config.deepep)  # a default may depend on the live buffer
    which = _SOURCES[stored.source if stored else "default"] + ", as EPAUTOTUNE_DISABLE is set" * is_disabled()
    rounds = []
    for setting in pair:
        samples = pool.trial(setting, 1, ROUNDS)
        if isinstance(samples, Failure):
            blamed = bool(stored and chosen and _blame_winners(pool, group, config, stored, setting, samples))
            remedy = _REMEDIES[blamed] if samples.kind == "wrong" or blamed else _REMEDY
            return [error("Round trip", f"with {which} ({setting}): {samples}", remedy)]
        rounds.append(samples)
    workload, traffic, on_gpu = pool.target.workload, pool.traffic, group.device.type == "cuda"
    assert traffic is not None
    combine_us = median(rounds[1].slowest_us) / (1 if workload.mode == "inference" else 2)
    link, num_bytes = ("RDMA", traffic.rdma_bytes) if traffic.rdma_bytes else ("NVL", traffic.nvl_bytes)
    text = (
        f"{pool.target.transport.name} moved {counted(workload.num_tokens, 'token')} a rank correctly on "
        f"{counted(len(group.nodes), 'rank')} with {which} ({pair}); a combine takes {duration(combine_us)}, "
        f"{rate(gigabytes_per_s(num_bytes, combine_us))} GB/s ({link if on_gpu else 'on CPUs'})"
    )
    totals_us = (list(map(operator.add, *ops)) for ops in zip(*(one.by_rank_us for one in rounds), strict=True))
    places = zip(group.nodes.items(), totals_us, strict=True)
    slow = find_stragglers([RankTimes(rank=rank, host=host, samples_us=us) for (rank, host), us in places], on_gpu)
    return [ok("Round trip", text), *(warning("Fabric", one.symptom, one.remedy) for one in slow)]


def _blame_winners(
    pool: WorkerPool, group: TuningGroup, config: Config, stored: Result, setting: Setting, failure: Failure
) -> bool:
    """Withdraw winners that failed if the baseline passes, and say whether it did."""
    baseline, size = pool.target.untuned(config.deepep), pool.size
    assert size is not None
    if setting in baseline or failure.kind == "oom":
        return False
    if failure.kind != "wrong" and pool.isolated:
        pool.stop()
        pool.open(size)
    if any(isinstance(pool.trial(one, 1, ROUNDS), Failure) for one in baseline):
        return False
    reason = f"{setting} failed ({failure.cause})"
    withdraw_winners(group, config, stored, reason)
    if failure.kind == "wrong" and not failure.passed_elsewhere:
        for one in stored.pair:
            if isinstance(again := pool.trial(one, 1, ROUNDS), Failure):
                if one == setting and again.kind == "wrong" and not again.passed_elsewhere:
                    withdraw_winners(group, config, stored, reason, [setting])
                break
    return True
