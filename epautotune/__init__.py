"""Finds the fastest safe DeepEP settings at start-up and uses them in every dispatch and combine."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
# Loaded on first use, so that importing the package costs nothing and touches neither torch nor deep_ep.
_NAMES = {
    "errors": ("EpautotuneError", "InputError", "RunError"),
    "frameworks.apply": ("apply",),
    "frameworks.switch": ("enable",),
    "hook": ("metrics", "setup", "shutdown", "step"),
    "moe.checkpointing": ("SAVED_OPS", "selective_contexts"),
    "moe.exchange": ("combine", "dispatch"),
    "moe.layer": ("MoE",),
    "recording": ("record_routing",),
    "results.format": ("Result", "load_result"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from epautotune.errors import EpautotuneError as EpautotuneError
    from epautotune.errors import InputError as InputError
    from epautotune.errors import RunError as RunError
    from epautotune.frameworks.apply import apply as apply
    from epautotune.frameworks.switch import enable as enable
    from epautotune.hook import metrics as metrics
    from epautotune.hook import setup as setup
    from epautotune.hook import shutdown as shutdown
    from epautotune.hook import step as step
    from epautotune.moe.checkpointing import SAVED_OPS as SAVED_OPS
    from epautotune.moe.checkpointing import selective_contexts as selective_contexts
    from epautotune.moe.exchange import combine as combine
    from epautotune.moe.exchange import dispatch as dispatch
    from epautotune.moe.layer import MoE as MoE
    from epautotune.recording import record_routing as record_routing
    from epautotune.results.format import Result as Result
    from epautotune.results.format import load_result as load_result


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'epautotune' has no attribute {name!r}")
    from epautotune.cluster.guest import own_imports

    with own_imports():
        value = globals()[name] = getattr(importlib.import_module(f"epautotune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
