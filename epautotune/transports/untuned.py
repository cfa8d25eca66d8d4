"""The transports that a framework may use and that are not tuned, and how to notice that it builds one.

Frameworks import them whether they use them or not, so only a call of what builds their buffers counts.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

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
    try:
        owner = functools.reduce(getattr, parents, module)
        original = inspect.getattr_static(owner, name)
        function = getattr(original, "__func__", original)

        @functools.wraps(function)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            notice()
            return function(*args, **kwargs)

        setattr(owner, name, type(original)(noticed) if isinstance(original, classmethod | staticmethod) else noticed)
    except (AttributeError, TypeError):  # a compiled class cannot be changed
        return lambda: None
    return functools.partial(setattr, owner, name, original)
