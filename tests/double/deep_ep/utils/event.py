# ruff: noqa: F401
from .. import _machine
from .._stream import EventHandle, EventOverlap

if not _machine.HAS_V2:
    raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)
