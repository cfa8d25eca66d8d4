"""NCCL's rules over gloo's transport. Every group is really gloo, and remembers what it was asked to be."""

import ctypes
import functools
import inspect
import os

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cudasim.device.context import make_context
from tests.cudasim.device.graphs import kernel
from tests.cudasim.device.streams import host_sync
from tests.cudasim.device.tensor import CudaTensor, host, is_cuda, use

_OF_TENSORS = (
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "reduce",
    "reduce_scatter_tensor",
)
_OF_OBJECTS = ("all_gather_object", "broadcast_object_list", "gather_object", "barrier")
_CONFIGS = {None: "cuda:nccl", "nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo"}

_config_of = {}
_connected = set()


def exchange(value):
    """All-gather a picklable value over the default group, past NCCL's rules."""
    return _gather(value, None)


def install():
    dist.init_process_group = _init_process_group
    dist.new_group = c10d.new_group = functools.partial(_new_group, c10d.new_group)
    dist.get_backend_config = _backend_config
    dist.get_backend = lambda group=None: "nccl" if "nccl" in _backend_config(group) else "gloo"
    for name in _OF_TENSORS:
        setattr(dist, name, kernel(_checked(getattr(dist, name), _check_tensors)))
    for name in _OF_OBJECTS:
        setattr(dist, name, _checked(getattr(dist, name), _check_objects))


def _gather(value, group):
    values = [None] * dist.get_world_size(group)
    c10d.all_gather_object(values, value, group)
    return values


def _init_process_group(backend=None, *args, device_id=None, **kwargs):
    c10d.init_process_group("gloo", *args, **kwargs)
    _config_of.clear()
    _connected.clear()
    _config_of[dist.group.WORLD.group_name] = _CONFIGS.get(backend, backend)
    if device_id is not None and "nccl" in _backend_config():
        _connect(dist.group.WORLD, device_id)


def _new_group(new_group, ranks=None, timeout=None, backend=None, *args, **kwargs):
    group = new_group(ranks, timeout, "gloo", *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        _config_of[group.group_name] = _CONFIGS.get(backend, backend) if backend else _backend_config()
    return group


def _backend_config(group=None):
    return _config_of[(group or c10d._get_default_group()).group_name]


def _checked(collective, check):
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def call(*args, **kwargs):
        group = signature.bind(*args, **kwargs).arguments.get("group") or c10d._get_default_group()
        args, kwargs = check(collective.__name__, group, args, kwargs)
        return collective(*args, **kwargs)

    return call


def _check_tensors(name, group, args, kwargs):
    config = _backend_config(group)
    for tensor in (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)):
        if f"{tensor.device.type}:" not in config:
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
        if not is_cuda(tensor):
            continue
        use(tensor, True, name)
        if "cuda:nccl" not in config:
            host_sync(f"gloo's {name}")
        elif tensor.is_contiguous():
            _connect(group, tensor.device)
        else:
            raise ValueError("Tensors must be contiguous")
    return tree_map_only(CudaTensor, host, (args, kwargs))


def _check_objects(name, group, args, kwargs):
    """With no CPU back end, objects travel through the current GPU."""
    if "cpu:" not in _backend_config(group):
        _connect(group, None)
        host_sync(name)
    return args, {key: value for key, value in kwargs.items() if key not in ("device", "device_ids")}


def _connect(group, device):
    """What NCCL does at a group's first collective."""
    gpu = make_context(device)
    if group.group_name in _connected:
        return
    if plugin := os.environ.get("CUDASIM_NCCL_PLUGIN"):
        ctypes.CDLL(plugin)
    gpus = _gather((os.environ.get("NCCL_HOSTID"), gpu), group)
    if len(set(gpus)) < len(gpus):
        raise dist.DistBackendError(f"NCCL error: invalid usage. Duplicate GPU detected: the ranks are on {gpus}")
    _connected.add(group.group_name)
