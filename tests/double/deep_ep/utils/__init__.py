# ruff: noqa: F401
from .. import _machine
from .._stream import EventHandle

if not _machine.HAS_V2:  # 2.x moved it, which breaks the imports of older frameworks
    from .._stream import EventOverlap
