"""Making a CPU build of torch answer as a CUDA build does on a host of B200s."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import torch

from tests.cudasim.device import collectives, context, graphs, streams
from tests.cudasim.device.generator import Generator
from tests.cudasim.device.tensor import CudaTensor, run_op

aten = torch.ops.aten
_TOTAL_BYTES, _FREE_BYTES = 191 * 10**9, 180 * 10**9
# Every other factory is one of these, followed by an operation on the new tensor.
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.randperm.default,
    aten.randperm.generator,
)
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install(guard):
    context.current = ctypes.c_int.in_dll(guard, "cudasim_current_device")
    torch.autograd.set_multithreading_enabled(False)  # there are no device threads
    torch.__future__.set_swap_module_params_on_conversion(True)  # `param.data = ...` cannot change a tensor's class
    for op in _FACTORIES:
        _library.impl(op, functools.partial(_factory, op), "CUDA")
    torch.tensor, torch.as_tensor = _through_host(torch.tensor), _through_host(torch.as_tensor)
    torch.Generator = Generator
    torch.compile = functools.partial(_compile, torch.compile)
    torch.version.cuda = "13.1"
    torch.cuda.nccl.version = lambda: (2, 32, 3)
    torch.cuda.nvtx.range = contextlib.nullcontext
    for name, replacement in _TORCH_CUDA.items():
        setattr(torch.cuda, name, replacement)
    collectives.install()


def _factory(op, *args, **kwargs):
    return run_op(op, args, kwargs)


def _compile(real, *args, **kwargs):
    """Have Dynamo trace these tensors as plain CUDA tensors. Only its `eager` back end can then run the graph."""
    from torch._dynamo.variables.builder import VariableBuilder

    VariableBuilder._type_dispatch()[CudaTensor] = VariableBuilder.wrap_tensor
    return real(*args, **kwargs)


def _through_host(build):
    """torch builds tensors from Python data where no subclass can see it."""

    @functools.wraps(build)
    def call(data, dtype=None, device=None, requires_grad=False, **kwargs):
        if isinstance(data, torch.Tensor):
            tensor = build(data, dtype=dtype, device=data.device, **kwargs).to(device or data.device)
        else:
            tensor = build(data, dtype=dtype, device="cpu", **kwargs).to(device or torch.empty(0).device)
        return tensor.requires_grad_() if requires_grad else tensor

    return call


class _OnDevice(contextlib.AbstractContextManager):
    def __init__(self, device):
        self._device = device

    def __enter__(self):
        self._before = context.current.value
        context.current.value = context.index_of(self._device)

    def __exit__(self, *_):
        context.current.value = self._before


def _properties(device=None):
    context.initialize()
    return SimpleNamespace(
        name="NVIDIA B200",
        major=10,
        minor=0,
        multi_processor_count=148,
        total_memory=_TOTAL_BYTES,
        uuid=f"simulated-{context.index_of(device)}",
    )


def _current_device():
    context.initialize()
    return context.current.value


def _set_device(device):
    context.current.value = context.make_context(device)  # as cudaSetDevice does from CUDA 12


def _mem_get_info(device=None):
    context.make_context(device)
    return _FREE_BYTES, _TOTAL_BYTES


_TORCH_CUDA = {
    "CUDAGraph": graphs.CUDAGraph,
    "Event": streams.Event,
    "Stream": streams.Stream,
    "_lazy_init": context.initialize,
    "_sleep": streams.sleep,
    "current_device": _current_device,
    "current_stream": streams.current_stream,
    "device": _OnDevice,
    "device_count": context.gpu_count,
    "empty_cache": lambda: None,
    "get_device_capability": lambda device=None: (_properties(device).major, _properties(device).minor),
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_properties": _properties,
    "graph": graphs.capturing,
    "is_available": lambda: context.gpu_count() > 0,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: streams.capture is not None,
    "is_initialized": lambda: context.initialized,
    "mem_get_info": _mem_get_info,
    "memory_allocated": lambda device=None: 0,
    "memory_reserved": lambda device=None: 0,
    "set_device": _set_device,
    "stream": streams.on_stream,
    "synchronize": streams.synchronize,
    # Random numbers come from the CPU's generator, which torch seeds and saves anyway.
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "manual_seed": lambda seed: None,
    "manual_seed_all": lambda seed: None,
    "set_rng_state": lambda state, device=None: None,
}
