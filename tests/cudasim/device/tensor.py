"""Tensors that say `cuda` and hold host data, and the checks that every operation on them passes."""

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cudasim.device import streams
from tests.cudasim.device.context import make_context
from tests.cudasim.device.generator import check_generator
from tests.cudasim.device.graphs import kernel
from tests.cudasim.device.kernels import run_kernel

aten = torch.ops.aten
_CPU = torch.device("cpu")
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READ_BACK = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.equal, aten.masked_select, aten._unique2}
_ONLY_ALLOCATE = {aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.zeros_like, aten.new_zeros}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, device=None):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            data.shape,
            strides=data.stride(),
            storage_offset=data.storage_offset(),
            dtype=data.dtype,
            device=torch.device("cuda", make_context(device)),
        )
        tensor.on_host = data
        return tensor

    def __repr__(self):
        return f"CudaTensor({self.on_host}, device={self.device})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def record_stream(self, stream):
        """Freed memory is never reused here."""

    def data_ptr(self):
        return self.on_host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run_op(op, args, kwargs or {})


def is_cuda(tensor):
    return isinstance(tensor, CudaTensor)


def host(tensor):
    """The CPU tensor behind a simulated one, unchecked."""
    return tensor.on_host


def to_device(cpu_tensor):
    """Wrap a CPU tensor as one on the current GPU, without a copy."""
    return CudaTensor(cpu_tensor)


def launch(reads, writes):
    """Queue work on DeepEP's stream that reads and writes these tensors (or None), and return its position."""
    return streams.enqueue(*([_storage(t) for t in tensors if t is not None] for tensors in (reads, writes)))


def use(tensor, writing, what):
    """Fail if the current stream may not touch `tensor` yet."""
    streams.touch(_storage(tensor), writing, what)


def run_on_current_stream(reads, writes, what):
    for writing, tensors in enumerate((reads, writes)):
        for tensor in filter(is_cuda, tensors):
            use(tensor, writing, what)


def run_op(op, args, kwargs):
    if custom := OPDEFS.get(op._schema.name):
        return custom._init_fn(*args, **kwargs)  # its body is the program's own, and sees the device
    if op.namespace == "deepep":  # torchtitan registers these as CUDA kernels, written in Python
        return op._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
    return _run_builtin(op, args, kwargs)


@kernel
def _run_builtin(op, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device = kwargs.get("device") or next(tensor.device for tensor in tensors if is_cuda(tensor))
    written = _written(op, args, kwargs)
    _check_devices(op, args, tensors, written)
    for generator in (leaf for leaf in leaves if isinstance(leaf, torch.Generator)):
        check_generator(generator, device)
    if not op.is_view and op.overloadpacket not in _ONLY_ALLOCATE:
        for tensor in filter(is_cuda, tensors):
            use(tensor, any(tensor is other for other in written), op)
    to_host = device.type == "cpu" or not all(map(is_cuda, written))
    if op.overloadpacket in _READ_BACK or (to_host and op.overloadpacket in (aten._to_copy, aten.copy_)):
        streams.host_sync(str(op))

    host_args, host_kwargs = tree_map_only(CudaTensor, host, (args, kwargs))
    if device.type != "cuda":
        return run_kernel(op, host_args, host_kwargs)
    if "device" in kwargs:
        host_kwargs["device"] = _CPU
    result = run_kernel(op, host_args, host_kwargs)
    in_place = {id(host(tensor) if is_cuda(tensor) else tensor): tensor for tensor in written}
    result = tree_map_only(
        torch.Tensor, lambda t: in_place[id(t)] if id(t) in in_place else CudaTensor(t, device), result
    )
    if not op.is_view and not written:
        run_on_current_stream([], tree_leaves(result), op)
    return result


def _storage(tensor):
    return host(tensor).untyped_storage()


def _written(op, args, kwargs):
    if not op._schema.is_mutable:
        return []
    arguments = op._schema.arguments
    given = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **kwargs}
    values = [given.get(a.name) for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _check_devices(op, args, tensors, written):
    """As on a GPU, only copies, indices and CPU scalars may come from another device."""
    if op.overloadpacket is aten.copy_:
        return
    if op.overloadpacket in _TAKE_CPU_INDICES:
        tensors = [args[0], *(index for index in args[1] if is_cuda(index)), *args[2:3]]
    devices = {str(t.device) for t in tensors if is_cuda(t) or t.dim() > 0} | {str(t.device) for t in written}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(devices)}")
