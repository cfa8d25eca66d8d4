"""`doctor`'s checks of a running job: where its ranks are, and one verified round trip."""

import contextlib
import dataclasses
import math
import operator
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import torch

from epautotune.cluster.channel import open_channel
from epautotune.cluster.hardware import driver_version, gpu_id, gpu_of
from epautotune.cluster.job import Job
from epautotune.cluster.placement import node_name
from epautotune.config.schema import Config
from epautotune.config.workload import token_capacity
from epautotune.doctor.finding import Finding, error, ok, warning
from epautotune.reports.fabric import find_stragglers, gigabytes_per_s
from epautotune.reports.report import counted, duration, listed, rate
from epautotune.results.format import RankTimes, Result
from epautotune.space.grid import untuned_pair
from epautotune.space.sizes import buffer_size
from epautotune.tuning.crew import Failure
from epautotune.tuning.decide import stored_result
from epautotune.tuning.group import Cohort, form_cohort
from epautotune.tuning.session import open_session
from epautotune.workers.budget import Budget
from epautotune.workers.pool import Workshop, with_output

ROUNDS = 8
_REMEDY = "Look the message up in docs/troubleshooting.md, and check the findings above."
_REMEDIES = {  # by whether the settings were tuned
    False: "Do not train on this installation. Run DeepEP's own tests on these nodes, and build it again.",
    True: "Do not train with these settings. Run `epautotune tune --force`, which also checks DeepEP's default.",
}
_SOURCES = {"file": "the given result", "cache": "the cached winners", "default": "untuned settings"}


def check_placement(seats: Sequence[dict[str, str]]) -> Iterator[Finding]:
    """`seats` are by rank, each with its host, the id of its GPU, and its software."""
    hosts: dict[str, list[int]] = defaultdict(list)
    for rank, seat in enumerate(seats):
        hosts[seat["host"]].append(rank)
    if scattered := [host for host, ranks in hosts.items() if ranks[-1] - ranks[0] >= len(ranks)]:
        remedy = "Start with torchrun, or with srun --distribution=block, so that groups stay on their nodes."
        yield warning("Placement", f"the ranks on {scattered[0]} are not consecutive", remedy)
    elif len({len(ranks) for ranks in hosts.values()}) > 1:
        counts = listed(f"{len(ranks)} on {host}" for host, ranks in hosts.items())
        yield warning(
            "Placement", f"nodes hold different numbers of ranks: {counts}", "Pass --ntasks-per-node to srun."
        )
    else:
        yield ok("Placement", f"{counted(len(hosts), 'node')} x {counted(len(seats) // len(hosts), 'rank')}")
    gpus = [(seat["host"], seat["gpu"]) for seat in seats if seat["gpu"]]
    if shared := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
        yield error("Placement", f"ranks {listed(shared)} share GPUs", "Start one rank for each GPU of a node.")
    if odd := next((seat for seat in seats if seat["software"] != seats[0]["software"]), None):
        text = f"{seats[0]['host']} has {seats[0]['software']}, but {odd['host']} has {odd['software']}"
        yield warning("Placement", text, "Use the same GPUs and software on every node.")


def placement_findings(config: Config, job: Job) -> list[Finding]:
    """On rank 0."""
    software = [gpu_of(job.device).name, f"torch {torch.__version__}", driver_version(job.device)]
    seat = {
        "host": node_name(),
        "gpu": "" if config.deepep.share_gpu else gpu_id(job.device),
        "software": ", ".join(filter(None, software)),
    }
    with open_channel() as channel:
        seats = channel.all_gather(seat)  # holds the others back, whose failure could end rank 0 before it has printed
    return list(check_placement(seats)) if channel.leads else []


@contextlib.contextmanager
def _killed_after(limit_s: float) -> Iterator[None]:
    """NVSHMEM's start-up can hang while holding the GIL, so only the kernel can end it."""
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
    with open_channel() as channel:
        cohort = form_cohort(channel, config, job.expert_group(config), job.device, has_experts=True)
        assert cohort is not None
        stored = stored_result(cohort, config) if cohort.channel.leads else None
        with open_session(cohort, config, token_capacity(config)) as session:
            in_process = session.worker is not None
            with _killed_after(config.deepep.startup_timeout_s) if in_process else contextlib.nullcontext():
                if cohort.channel.leads:
                    shop = Workshop(session.crew, cohort.target, config, not in_process, Budget(None))
                    findings = _round_trip(shop, cohort, config, stored)
                    shop.stop(gently=findings[0].level == "ok")
                    session.crew.dismiss()
                else:
                    session.crew.follow()
        gathered = channel.gather([dataclasses.asdict(finding) for finding in findings])
    return [Finding(**finding) for theirs in gathered for finding in theirs]


def _round_trip(shop: Workshop, cohort: Cohort, config: Config, stored: Result | None) -> list[Finding]:
    chosen = stored.pair if stored and stored.source != "default" else None
    shop.open(buffer_size(shop.target, chosen or untuned_pair(shop.target, config)))
    pair = chosen or untuned_pair(shop.target, config)  # V2's default is known only now
    which = _SOURCES[stored.source if stored else "default"]
    rounds = []
    for setting in pair:
        samples = shop.trial(setting, 1, ROUNDS)
        if isinstance(samples, Failure):
            remedy = _REMEDIES[chosen is not None] if samples.kind == "wrong" or chosen else _REMEDY
            return [error("Round trip", f"with {which} ({setting}): {with_output(samples)}", remedy)]
        rounds.append(samples)
    workload, traffic, on_gpu = shop.target.workload, shop.traffic, cohort.device.type == "cuda"
    assert traffic is not None
    combine_us = median(rounds[1].slowest_us) / (1 if workload.mode == "inference" else 2)
    link, num_bytes = ("RDMA", traffic.rdma_bytes) if traffic.rdma_bytes else ("NVL", traffic.nvl_bytes)
    text = (
        f"{shop.target.backend} moved {counted(workload.num_tokens, 'token')} a rank correctly on "
        f"{counted(len(cohort.nodes), 'rank')} with {which} ({pair}); a combine takes {duration(combine_us)}, "
        f"{rate(gigabytes_per_s(num_bytes, combine_us))} GB/s ({link if on_gpu else 'on CPUs'})"
    )
    ranks = [
        RankTimes(rank=rank, host=host, samples_us=list(map(operator.add, dispatch_us, combine_us)))
        for (rank, host), dispatch_us, combine_us in zip(
            cohort.nodes.items(), *(samples.by_rank_us for samples in rounds), strict=True
        )
    ]
    slow = find_stragglers(ranks, on_gpu)
    return [ok("Round trip", text), *(warning("Fabric", one.symptom, one.remedy) for one in slow)]
