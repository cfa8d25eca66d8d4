"""The memory and the queue pairs that a buffer takes."""

from typing import NamedTuple


class BufferSize(NamedTuple):
    """A transport with one allocation counts it as `nvl_bytes`. `num_qps` is 0 where its own count will do."""

    nvl_bytes: int = 0
    rdma_bytes: int = 0
    num_qps: int = 0

    @property
    def total_bytes(self) -> int:
        return self.nvl_bytes + self.rdma_bytes

    def covering(self, other: "BufferSize") -> "BufferSize":
        return BufferSize(*map(max, self, other))


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
