"""The simulated CUDA device, as a stand-in for a compiled extension sees it. Importing it changes nothing in torch."""

from tests.cudasim.device.collectives import exchange
from tests.cudasim.device.graphs import kernel
from tests.cudasim.device.streams import host_sync, wait_for
from tests.cudasim.device.tensor import host, is_cuda, launch, run_on_current_stream, to_device

__all__ = [
    "exchange",
    "host",
    "host_sync",
    "is_cuda",
    "kernel",
    "launch",
    "run_on_current_stream",
    "to_device",
    "wait_for",
]
