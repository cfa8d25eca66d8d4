"""Operations that the CPU does differently from a GPU, or far too slowly."""

import torch

from tests.cudasim.device.context import trap

aten = torch.ops.aten
_WARM_UP_SHAPE = (4096, 4096)
_FLUSH_BYTES = 10**8
_TMA_BYTES = 16


def run_kernel(op, args, kwargs):
    """Run `op` on host tensors."""
    if _is_busywork(op, args):
        return args[0]
    if op.overloadpacket is aten.mm and op._overloadname == "dtype":  # only CUDA has it
        left, right, dtype = args
        return left.to(dtype) @ right.to(dtype)
    if op.overloadpacket is aten._assert_async and not args[0]:
        trap(args[1] if args[1:] else "an assertion")
    if op is aten.histc.default:  # only CUDA counts integers
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if op.overloadpacket is aten._grouped_mm:
        _check_group_alignment(*args, **kwargs)
    return op(*args, **kwargs)


def _is_busywork(op, args):
    """The clock's warm-up and its flush of the L2 cache, whose results nobody reads."""
    if op is aten.mm.default:
        return args[0].shape == args[1].shape == _WARM_UP_SHAPE
    return op is aten.zero_.default and args[0].dtype == torch.uint8 and args[0].numel() > _FLUSH_BYTES


def _check_group_alignment(left, right, offs=None, *_, **__):
    """Where groups are cut along a contiguous dimension, the GPU's kernel asserts that each starts on 16 bytes."""
    left_by_rows, right_by_rows = left.stride(-1) == 1, right.stride(-1) == 1
    cuts_contiguous = (left_by_rows or not right_by_rows) if right.dim() == 2 else not left_by_rows
    if offs is not None and cuts_contiguous and (offs[:-1] * left.element_size() % _TMA_BYTES).any():
        trap("a group is not a multiple of 16 bytes")
