"""`deep_ep_cpp` of the Hybrid-EP branch, as far as importing the package needs it."""

from tests.cudasim.extension.binding import not_simulated
from tests.cudasim.extension.v1 import Config, EventHandle, is_sm90_compiled

__all__ = ["Buffer", "Config", "EventHandle", "is_sm90_compiled"]


class Buffer:
    def __init__(self, *_):
        not_simulated(v1_on_the_hybrid_branch=True)
