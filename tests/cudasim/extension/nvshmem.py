"""NVSHMEM's start and end. A process has one instance, which reads its environment when it starts."""

import os

import torch.distributed as dist

from tests.cudasim.extension.binding import require

_users = 0
_num_qps = 0


def unique_id(rank=None):
    return bytearray(f"nvshmem of rank {dist.get_rank() if rank is None else rank}".encode())


def init(root_id, root_rank):
    """Returns the queue pairs per peer. While an earlier buffer lives, they stay what that one asked for."""
    global _users, _num_qps
    require(root_id == unique_id(root_rank), "the NVSHMEM id is that of the same GPU on the first node")
    require(os.environ.get("NVSHMEM_IB_ENABLE_IBGDA") == "1", "IBGDA is enabled")
    if not _users:
        _num_qps = int(os.environ["NVSHMEM_IBGDA_NUM_RC_PER_PE"])
    _users += 1
    return _num_qps


def finalize():
    global _users
    _users -= 1
