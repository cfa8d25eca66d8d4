"""The border between Python and C++: pybind11's argument conversion, and how the extension refuses a call."""

import functools
import inspect
import os
import typing

import torch

from tests.cudasim.device import host, is_cuda, kernel
from tests.double.deep_ep._rules import EXC, Machine, first_broken


def _converts(value, annotation):
    kinds = typing.get_args(annotation) or (annotation,)
    if int in kinds and hasattr(value, "__index__"):
        return True
    if bool in kinds:  # pybind11 takes None and any number
        return value is None or hasattr(value, "__bool__")
    return isinstance(value, kinds)


def bound(function):
    """Checks the arguments against their annotations, as pybind11 does, and keeps the call's own tensors on the CPU."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in function.__annotations__ and not _converts(value, function.__annotations__[name]):
                raise TypeError(f"{function.__name__}(): incompatible function arguments: {name} is {type(value)}")
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return kernel(call)


def require(holds, rule):
    """A host assert, which each release words in its own way."""
    if holds:
        return
    if os.environ["CUDASIM_API"] == "v1":
        raise RuntimeError(f"Failed: Assertion error cudasim:1 '{rule}'")
    raise RuntimeError(f"Assertion exception (cudasim:1): {rule}")


def require_on_device(holds, rule):
    """What no host code checks: on a GPU the kernel would trap, or spin until it does."""
    if not holds:
        raise RuntimeError(f"CUDA error: unspecified launch failure (simulated: {rule})")


def obey(rules):
    if broken := first_broken(rules):
        kind, rule = broken
        (require if kind == EXC else require_on_device)(False, rule)


def not_simulated(**used):
    if names := [name for name, value in used.items() if value]:
        raise NotImplementedError(f"the simulated extension has no {', '.join(names)}")


def checked(name, tensor, dtype, *shape, contiguous=True):
    """Returns the CPU tensor behind an argument. A size or a dtype of None accepts any."""
    require(tensor is not None, f"{name} is given")
    require(is_cuda(tensor), f"{name} is on the GPU")
    require(tensor.is_contiguous() or not contiguous, f"{name} is contiguous")
    require(dtype in (None, tensor.dtype), f"{name} is {dtype}")
    sizes_fit = (wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True))
    require(tensor.dim() == len(shape) and all(sizes_fit), f"{name} has the shape {shape}")
    return host(tensor).detach()


def checked_if_given(name, tensor, dtype, *shape, contiguous=True):
    return None if tensor is None else checked(name, tensor, dtype, *shape, contiguous=contiguous)


def machine(release):
    return Machine(release, torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
