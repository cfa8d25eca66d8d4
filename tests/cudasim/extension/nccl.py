"""What 2.x asks of NCCL. A communicator is an opaque number, and spans the whole job."""

import os

import torch.distributed as dist

from tests.cudasim.extension import wire
from tests.cudasim.extension.binding import bound, require
from tests.double.deep_ep._rules import Fabric


def fabric_of(comm, *modes):
    require(comm != 0, "the NCCL communicator exists")  # torch makes its own at the group's first collective
    num_ranks = dist.get_world_size()
    slot_alignment = 64 if os.environ["CUDASIM_API"] == "2.5" else 32
    return Fabric(num_ranks, min(wire.ranks_per_host(), num_ranks), *modes, slot_alignment=slot_alignment)


def get_local_nccl_unique_id():
    return bytearray(f"nccl of rank {dist.get_rank()}".encode())


@bound
def create_nccl_comm(root_unique_id: bytearray, num_ranks: int, rank: int):
    wire.require_whole_job(rank, num_ranks)
    wire.meet({"op": "create_nccl_comm", "id": root_unique_id})
    return 1


def destroy_nccl_comm(comm):
    """There is nothing to free."""


@bound
def get_physical_domain_size(comm: int):
    fabric = fabric_of(comm)
    return fabric.ranks // fabric.nvlink_ranks, fabric.nvlink_ranks


@bound
def get_logical_domain_size(comm: int, allow_hybrid_mode: bool):
    fabric = fabric_of(comm, allow_hybrid_mode)
    return fabric.scaleout, fabric.scaleup
