"""DeepEP's own methods, for the trials and defaults that `apply` must not touch."""

import inspect
from typing import Any

ORIGINAL = "_epautotune_original"  # on a replacement: what it replaced
_REPLACEABLE = (
    "__init__",
    "dispatch",
    "combine",
    "dispatch_with_permute",
    "combine_with_unpermute",
    "get_dispatch_config",
    "get_combine_config",
    "get_theoretical_num_sms",
)


def unpatched(kind: type) -> Any:
    """Return a subclass that keeps DeepEP's own methods, whatever is patched before or after."""
    names = [name for name in _REPLACEABLE if hasattr(kind, name)]
    kept = {name: inspect.getattr_static(kind, name) for name in names}
    for name in names:
        while (earlier := getattr(getattr(kept[name], "__func__", kept[name]), ORIGINAL, None)) is not None:
            kept[name] = earlier
    return type(kind.__name__, (kind,), {**kept, "__module__": kind.__module__})
