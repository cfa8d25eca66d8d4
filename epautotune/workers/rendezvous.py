"""Where the children of one expert-parallel group find each other."""

import contextlib
import ipaddress
import socket
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist

from epautotune.cluster.channel import Channel, job_store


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
        offer = "127.0.0.1" if one_node else _own_address(job_host), server.port, uuid.uuid4().hex
    host, port, token = channel.broadcast(offer)
    first_rank = dist.get_global_rank(group, 0) if group else 0
    yield Rendezvous(str(host or job_host), port, f"epautotune/children/{token}/{first_rank}")


def _own_address(job_host: str | None) -> str | None:
    """Find this host's address on the way to the job's store, as its name need not resolve. None if it is that host."""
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
