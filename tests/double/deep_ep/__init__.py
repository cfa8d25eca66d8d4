"""A strict CPU double of DeepEP. Like each real release, it exports that release's names and no others."""
# ruff: noqa: F401

import torch

from . import _machine
from ._stream import EventOverlap

if not _machine.machine().early:
    topk_idx_t = torch.int64
if _machine.RELEASE != "2.5":
    from ._v1 import Buffer, Config
if _machine.RELEASE == "hybrid":
    from ._hybrid_config import HybridEpConfigInstance
    from .hybrid_ep_buffer import HybridEPBuffer
if _machine.HAS_V2:
    from . import _v2
    from ._stream import EventHandle
    from ._v2 import EPHandle

    __version__ = _machine.RELEASE + ".0"
    globals()[_v2.NAME] = type(_v2.NAME, (_v2.Buffer,), {})
