"""Finds the fastest safe DeepEP settings at start-up and uses them in every dispatch and combine."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "SAVED_OPS",
    "EpautotuneError",
    "InputError",
    "MoE",
    "Result",
    "RunError",
    "apply",
    "combine",
    "dispatch",
    "enable",
    "load_result",
    "metrics",
    "record_routing",
    "selective_contexts",
    "setup",
    "shutdown",
    "step",
]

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

if TYPE_CHECKING:
    from epautotune.errors import EpautotuneError, InputError, RunError
    from epautotune.frameworks.apply import apply
    from epautotune.frameworks.switch import enable
    from epautotune.hook import metrics, setup, shutdown, step
    from epautotune.moe.checkpointing import SAVED_OPS, selective_contexts
    from epautotune.moe.exchange import combine, dispatch
    from epautotune.moe.layer import MoE
    from epautotune.recording import record_routing
    from epautotune.results.format import Result, load_result


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'epautotune' has no attribute {name!r}")
    from epautotune.cluster.guest import own_imports

    with own_imports():
        value = globals()[name] = getattr(importlib.import_module(f"epautotune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
