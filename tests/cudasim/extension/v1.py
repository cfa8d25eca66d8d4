"""`deep_ep_cpp`, the extension of a V1 release."""

from torch import int64 as topk_idx_t

from tests.cudasim.extension.buffer_v1 import Buffer
from tests.cudasim.extension.config import Config
from tests.cudasim.extension.events import EventHandle

__all__ = ["Buffer", "Config", "EventHandle", "is_sm90_compiled", "topk_idx_t"]


def is_sm90_compiled():
    return True
