"""V1's `Config`. The real one shows Python nothing but its size hints."""

from tests.cudasim.extension.binding import bound, obey, require
from tests.double.deep_ep._rules import Knobs, v1_config


class Config:
    __slots__ = ("__weakref__", "_knobs")  # a pybind11 object takes no new attributes

    @bound
    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ):
        self._knobs = Knobs(
            num_sms,
            num_max_nvl_chunked_send_tokens,
            num_max_nvl_chunked_recv_tokens,
            num_max_rdma_chunked_send_tokens,
            num_max_rdma_chunked_recv_tokens,
        )
        obey(v1_config(self._knobs))

    @bound
    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int, /):
        self._check(num_ranks)
        return self._knobs.nvl_hint(hidden_bytes, num_ranks)

    @bound
    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int, /):
        self._check(num_ranks)
        return self._knobs.rdma_hint(hidden_bytes, num_ranks)

    def _check(self, num_ranks):
        require(num_ranks <= 8 or num_ranks % 8 == 0, "more than 8 ranks fill whole nodes")
        require(num_ranks <= 8 or self._knobs.num_sms % 2 == 0, "num_sms is even")
