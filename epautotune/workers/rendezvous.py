"""Where the children of one expert-parallel group find each other."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist

from epautotune.cluster.channel import Channel, job_store
from epautotune.cluster.rendezvous import own_address


class Rendezvous(NamedTuple):
    host: str
    port: int
    prefix: str  # never used twice, as its keys name dead sockets


@contextlib.contextmanager
def open_rendezvous(channel: Channel, group: dist.ProcessGroup | None, one_node: bool) -> Iterator[Rendezvous]:
    """Serve a store on the lead. On the job's own, a child's NCCL error would tell the trainers to abort."""
    theirs = job_store()
    while isinstance(theirs, dist.PrefixStore):
        theirs = theirs.underlying_store
    job_host = theirs.host if isinstance(theirs, dist.TCPStore) else None
    offer = None
    if channel.leads:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # listens on every interface
        offer = "127.0.0.1" if one_node else own_address(job_host), server.port, uuid.uuid4().hex
    host, port, token = channel.broadcast(offer)
    first_rank = dist.get_global_rank(group, 0) if group else 0
    yield Rendezvous(str(host or job_host), port, f"epautotune/children/{token}/{first_rank}")
