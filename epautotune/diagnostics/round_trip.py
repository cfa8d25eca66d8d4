"""`doctor`'s checks of a running job: where its ranks are, and one verified round trip."""

import contextlib
import math
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import torch

from epautotune import hook
from epautotune.cluster.channel import open_channel
from epautotune.cluster.hardware import driver_version, gpu_id, gpu_of
from epautotune.cluster.job import Job
from epautotune.cluster.placement import node_name
from epautotune.config.schema import Config
from epautotune.diagnostics.bench import reported_as, time_calls
from epautotune.diagnostics.finding import Finding, error, ok, warning
from epautotune.log import logger
from epautotune.results.fabric import find_stragglers, gigabytes_per_s
from epautotune.results.format import RankTimes
from epautotune.results.report import counted, duration, listed, rate
from epautotune.state import STATE
from epautotune.tuning.measure import Probe
from epautotune.tuning.routing import make_routing

ROUNDS = 8
_REMEDY = "Look the message up in docs/troubleshooting.md, and check the findings above."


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


def placement_findings(job: Job) -> list[Finding]:
    """On rank 0."""
    software = [gpu_of(job.device).name, f"torch {torch.__version__}", driver_version(job.device)]
    seat = {
        "host": node_name(),
        "gpu": gpu_id(job.device),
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
    """On rank 0. Uses the settings that a job would get without tuning."""
    limit_s = config.deepep.startup_timeout_s
    if job.rank == 0:
        logger.info("starting the round trip; if it hangs, SIGALRM ends the ranks after %g s", limit_s)
    with _killed_after(limit_s), reported_as("the round trip", job.rank, _REMEDY):
        hook.start(config.with_deepep(autotune=False, save_to=None), job.expert_group(config))
        backend, settings = STATE.active()
        workload = backend.target.workload
        with open_channel() as channel:
            probe = Probe(backend, make_routing(workload, config.deepep.search, job.rank % workload.num_ranks))
            rounds = [time_calls(probe, settings) for _ in range(1 + ROUNDS)]
            wrong = next((fault for _, fault in rounds if fault), None)
            gathered = channel.gather([node_name(), wrong, [times_us for times_us, _ in rounds[1:]]])
    if not gathered:
        return []
    remedy = "Do not train on this installation. Run DeepEP's own tests on these nodes, and build it again."
    if faults := [f"on rank {rank}, {fault}" for rank, (_, fault, _) in enumerate(gathered) if fault]:
        return [error("Round trip", faults[0], remedy)]
    combine_us = max(median(times_us["combine"] for times_us in own) for _, _, own in gathered)
    traffic = probe.traffic()
    link, num_bytes = ("RDMA", traffic.rdma_bytes) if traffic.rdma_bytes else ("NVL", traffic.nvl_bytes)
    where = link if job.device.type == "cuda" else "on CPUs"
    text = (
        f"{backend.target.backend} moved {counted(workload.num_tokens, 'token')} a rank correctly on "
        f"{counted(job.world_size, 'rank')}; a combine takes {duration(combine_us)}, "
        f"{rate(gigabytes_per_s(num_bytes, combine_us))} GB/s ({where})"
    )
    ranks = [
        RankTimes(rank=rank, host=host, samples_us=[sum(times_us.values()) for times_us in own])
        for rank, (host, _, own) in enumerate(gathered)
    ]
    slow = find_stragglers(ranks, job.device.type == "cuda")
    return [ok("Round trip", text), *(warning("Fabric", one.symptom, one.remedy) for one in slow)]
