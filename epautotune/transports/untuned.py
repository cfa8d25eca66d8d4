"""The transports that a framework may use and that are not tuned, and how to notice that it builds one.

Frameworks import them whether they use them or not, so only a call of what builds their buffers counts.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from epautotune.transports.installed import Function, wrapped

LOW_LATENCY = "DeepEP's low-latency mode"
BUILDERS = {  # by module: the transport, and the function that builds its buffers
    "nccl.ep": ("NCCL EP", "Group.create"),
    "transformer_engine.pytorch.ep": ("Transformer Engine's NCCL EP", "ep_bootstrap"),
}


def installed_untuned() -> list[str]:
    """Name those whose modules are installed, without importing any."""
    return [title for name, (title, _) in BUILDERS.items() if _is_installed(*name.split("."))]


def _is_installed(package: str, *path: str) -> bool:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return any(any(Path(folder).glob("/".join(path) + end)) for folder in folders for end in ("", ".*"))


def notice_calls(module: ModuleType, path: str, notice: Callable[[], object]) -> Callable[[], object]:
    """Have `notice` called before the function at a dotted path, if this version has it. Return the undo."""
    *parents, name = path.split(".")

    def noticed(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        notice()
        return function(*args, **kwargs)

    undo = contextlib.ExitStack()
    with contextlib.suppress(AttributeError, TypeError):  # a compiled class cannot be changed
        undo.enter_context(wrapped(functools.reduce(getattr, parents, module), name, noticed))
    return undo.close
