"""The disposable process that benchmarks for one rank: `python -m epautotune.workers.child FD`."""

import signal
import sys
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from epautotune.cluster.processes import die_with_parent

if TYPE_CHECKING:
    from epautotune.workers.worker import Assignment, Rendezvous

_NO_TIMEOUT = timedelta(days=1)  # deadlines are the pool's


def _join(job: "Assignment", rendezvous: "Rendezvous") -> None:
    import torch
    import torch.distributed as dist

    from epautotune.cluster.hardware import group_backend
    from epautotune.transports.installed import find_deep_ep

    if job.target.release:
        find_deep_ep(job.target.transport.name)  # its import sets variables, and checks NCCL, before NCCL starts
    if job.device.type == "cuda":
        torch.cuda.set_device(job.device)
    token, size = torch.zeros(1, device=job.device), job.target.workload.num_ranks
    store = dist.PrefixStore(rendezvous.prefix, dist.TCPStore(rendezvous.host, rendezvous.port, timeout=_NO_TIMEOUT))
    backend = group_backend(job.device, job.config.deepep.share_gpu)
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=size, timeout=_NO_TIMEOUT)
    dist.all_reduce(token)  # NCCL takes its memory now, before the free memory is read


def main() -> None:
    die_with_parent()
    # Slurm and a terminal signal every process. Dying before the parent would look like a candidate's fault.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    import torch.distributed as dist

    from epautotune.workers.worker import Worker, failure_of

    parent = Connection(int(sys.argv[1]))
    job, rendezvous = parent.recv()
    try:
        _join(job, rendezvous)
    except Exception as error:
        parent.recv()
        parent.send(failure_of(error))
        return
    worker = Worker(job, dist.group.WORLD)
    while True:
        parent.send(worker.answer(parent.recv(), tick=lambda: parent.send(None)))


if __name__ == "__main__":
    main()
