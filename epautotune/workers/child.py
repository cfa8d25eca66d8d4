"""The disposable process that benchmarks for one rank: `python -m epautotune.workers.child FD`."""

import signal
import sys
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from epautotune.cluster.processes import die_with_parent

if TYPE_CHECKING:
    from epautotune.workers.worker import Assignment, Worker

_NO_TIMEOUT = timedelta(days=1)  # deadlines are the supervisor's


class Meeting(NamedTuple):
    """Where the children of one group find each other. A prefix is never used twice: its keys name dead sockets."""

    host: str
    port: int
    prefix: str
    backend: str  # of their process group


def _join(assignment: "Assignment", meeting: Meeting) -> "Worker":
    import torch
    import torch.distributed as dist

    from epautotune.transports.installed import find_deep_ep
    from epautotune.workers.worker import Worker

    if assignment.target.backend != "torch":
        find_deep_ep(assignment.target.backend)  # its import sets variables, and checks NCCL, before NCCL starts
    device, size = assignment.device, assignment.target.workload.num_ranks
    if device.type == "cuda":
        torch.cuda.set_device(device)
    token = torch.zeros(1, device=device)
    store = dist.PrefixStore(meeting.prefix, dist.TCPStore(meeting.host, meeting.port, timeout=_NO_TIMEOUT))
    dist.init_process_group(meeting.backend, store=store, rank=assignment.rank, world_size=size, timeout=_NO_TIMEOUT)
    dist.all_reduce(token)  # NCCL takes its memory now, before the free memory is read
    return Worker(assignment, dist.group.WORLD)


def main() -> None:
    die_with_parent()
    # Slurm and a terminal signal every process. Dying before the parent would look like a candidate's fault.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    from epautotune.workers.worker import failure_of

    parent = Connection(int(sys.argv[1]))
    assignment, meeting = parent.recv()
    try:
        worker = _join(assignment, Meeting(*meeting))
    except Exception as error:
        parent.recv()
        parent.send(failure_of(error))
        return
    while True:
        parent.send(worker.answer(parent.recv(), tick=lambda: parent.send(None)))


if __name__ == "__main__":
    main()
