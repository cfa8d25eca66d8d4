"""An optimizer's state for the experts, which differs from rank to rank as they do, in its state dict.

Torch has state dict hooks only for single optimizers, and a layer never meets its own. So the first layer that is split
over ranks wraps two methods of `Optimizer`. They pass on the state of all other parameters as it is.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from epautotune.moe.shares import Share

_SHARES: weakref.WeakKeyDictionary[nn.Module, Share] = weakref.WeakKeyDictionary()


def watch(experts: nn.Module, share: Share) -> None:
    """Have every optimizer save and load its state for these experts as `share` does the experts."""
    if len(share.ranks) > 1:
        _SHARES[experts] = share
        _wrap_optimizers()


@functools.cache
def _wrap_optimizers() -> None:
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        return _converted(self, save(self), _to_saved)

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        load(self, _converted(self, state_dict, _from_saved))

    Optimizer.state_dict, Optimizer.load_state_dict = state_dict, load_state_dict  # type: ignore[method-assign]


def _converted(optimizer: Optimizer, saved: dict[str, Any], convert: Callable[..., Tensor]) -> dict[str, Any]:
    """Return `saved` with `convert` applied to each tensor in the experts' state."""
    # Modules are asked anew each time, since FSDP and `to_empty` replace their parameters.
    experts = {
        id(parameter): (name, share)
        for module, share in list(_SHARES.items())
        for name, parameter in module.state_dict(keep_vars=True).items()
    }
    changed: dict[Any, dict[str, Any]] = {}
    for group, saved_group in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):  # torch reports a mismatch
            if id(parameter) in experts and key in saved["state"]:
                name, share = experts[id(parameter)]
                present, changed[key] = optimizer.state.get(parameter, {}), {}
                for kind, value in saved["state"][key].items():
                    where = f"the optimizer's {kind} of experts.{name}"
                    one = functools.partial(convert, share, where, parameter, present.get(kind))
                    changed[key][kind] = tree_map_only(Tensor, one, value)
    return saved | {"state": saved["state"] | changed} if changed else saved


def _is_counter(tensor: Tensor) -> bool:
    return tensor.dim() <= 1 and tensor.numel() == 1


def _to_saved(share: Share, name: str, parameter: Tensor, present: object, tensor: Tensor) -> Tensor:
    return tensor if _is_counter(tensor) else share.to_saved(tensor)


def _from_saved(share: Share, name: str, parameter: Tensor, present: object, tensor: Tensor) -> Tensor:
    if _is_counter(tensor):
        return tensor
    return share.from_saved(name, tensor, present if isinstance(present, Tensor) else share.like(tensor, parameter))
