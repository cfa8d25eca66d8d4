"""Tensors of one rank's experts in a state dict: as parts of a tensor of all experts, and back again.

Parameters stay plain tensors of the local experts. Under one key on every rank, torch's distributed checkpoint would
take those for copies and keep only one. So a state dict holds DTensors, which say where each part belongs.
"""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._pytree import tree_leaves, tree_map_only

from epautotune.cluster.channel import job_store
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.state import STATE

_LABEL = "epautotune_share"  # an attribute of a saved plain tensor: the index of its rank in the group, and their count
# A DTensor refuses the first three. For the others it would gather, so that a local index named another rank's expert.
_ON_LOCAL = Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__getitem__, Tensor.__setitem__, Tensor.unbind
_REMEDY = (
    "Give each rank the file that it saved. To change the number of ranks, use torch.distributed.checkpoint or a "
    "state dict of all experts"
)


class Share(NamedTuple):
    """A rank's place in its expert-parallel group. It holds no process group, so that a layer can be copied."""

    ranks: tuple[int, ...] = (0,)
    place: int = 0

    def to_saved(self, tensor: Tensor) -> Tensor:
        """Return this rank's `tensor` as its part of the group's, joined along the first dimension. Shares memory."""
        if len(self.ranks) == 1:
            return tensor
        if not dist.is_initialized() or dist.get_rank() != self.ranks[self.place]:  # the job is over
            return _labelled(tensor, self.place, len(self.ranks))
        shape = len(self.ranks) * len(tensor), *tensor.shape[1:]
        if isinstance(tensor, DTensor):
            return _distributed(_local(tensor), self._mesh(tensor), (Shard(0), *tensor.placements), shape)
        return _LocalExperts.of(_distributed(tensor.detach(), self._mesh(tensor), (Shard(0),), shape))

    def from_saved(self, name: str, saved: Tensor, own: Tensor) -> Tensor:
        """Return what belongs in `own`, from a tensor of all experts or of this rank's, distributed or not."""
        count, first = len(own), self.place * len(own)
        whole = torch.Size([len(self.ranks) * count, *own.shape[1:]])
        place, size = getattr(saved, _LABEL, (self.place, len(self.ranks)))
        if (place, size) != (self.place, len(self.ranks)):
            raise InputError(
                f"{name} holds the experts of rank {place} in a group of {size}, and this is rank {self.place} in a "
                f"group of {len(self.ranks)}. {_REMEDY}."
            )
        if saved.shape not in (whole, own.shape):
            raise InputError(
                f"size mismatch for {name}: it is {list(saved.shape)}, where all experts are {list(whole)} and this "
                f"rank's {list(own.shape)}. Check the layer's arguments. {_REMEDY}."
            )
        if isinstance(saved, DTensor) and saved.shape != own.shape and _same_mesh(saved, own):
            saved = saved.full_tensor()  # set_state_dict has split a full tensor over FSDP's ranks alone
        part, have, want = _local(saved), _extent(saved, 0 if saved.shape == whole else first), _extent(own, first)
        if not _local(own).numel():  # FSDP has more ranks than rows
            part = part.new_empty(_local(own).shape)
        elif [len(span) for span in have] != list(part.shape) or not all(map(_covers, have, want)):
            raise InputError(
                f"{name} holds the part {_show(have)} of all experts, and this rank needs {_show(want)}. {_REMEDY}."
            )
        elif have != want:
            spans = (slice(ours.start - its.start, ours.stop - its.start) for its, ours in zip(have, want, strict=True))
            part = part[tuple(spans)].clone()  # a view that was assigned would keep all experts in memory
        return _distributed(part, own.device_mesh, own.placements, own.shape) if isinstance(own, DTensor) else part

    def like(self, saved: Tensor, parameter: Tensor) -> Tensor:
        """Return a tensor laid out as this rank's part of a saved optimizer state, which may be factored or flat."""
        if isinstance(saved, DTensor):
            if _same_mesh(saved, parameter):
                return saved
            dims = parameter.device_mesh.shape if isinstance(parameter, DTensor) else ()
            if saved.device_mesh.shape != (len(self.ranks), *dims):
                return parameter
            shape = len(saved) // len(self.ranks), *saved.shape[1:]
            if isinstance(parameter, DTensor):
                return _distributed(_local(saved), parameter.device_mesh, saved.placements[1:], shape)
            return _local(saved)
        if saved.dim() != parameter.dim() or len(saved) == 1:
            return saved
        if saved.shape[1:] == parameter.shape[1:]:
            return parameter
        return torch.empty(len(parameter), *saved.shape[1:], device="meta")

    def warn_if_repeated(self, name: str, saved: Tensor, own: Tensor) -> None:
        """Warn if another rank has loaded the same values as other experts. Waits for no rank."""
        unlabelled = saved.shape == own.shape and not isinstance(saved, DTensor) and not hasattr(saved, _LABEL)
        if len(self.ranks) == 1 or not unlabelled or saved.is_meta or not dist.is_initialized():
            return
        sample = saved.detach()[:, 0].float().cpu().numpy().tobytes()
        key = f"epautotune/loaded/{len(self.ranks)}/{name}/{zlib.crc32(sample)}"
        with contextlib.suppress(RuntimeError):  # loading does not need the store
            if (other := int(job_store().compare_set(key, "", str(self.place)))) != self.place:
                logger.warning(
                    "%s: ranks %d and %d of the group loaded the same experts. Unless that is meant, THE OTHER "
                    "EXPERTS ARE LOST. %s",
                    *(name, other, self.place, _REMEDY),
                )

    def _mesh(self, tensor: Tensor) -> DeviceMesh:
        """Return a mesh of the group, followed by FSDP's dimensions if it shards `tensor`. Makes no collective call."""
        ranks, groups = torch.tensor(self.ranks, device="cpu"), []
        device = (STATE.backend.device if tensor.is_meta and STATE.backend else tensor.device).type
        if isinstance(tensor, DTensor):
            inner = tensor.device_mesh
            if len(set(self.ranks) & set(inner.mesh.flatten().tolist())) > 1:
                raise InputError(
                    f"MoE: FSDP shards the experts over the ranks {inner.mesh.tolist()}, which hold different ones. "
                    "Shard `experts` by itself, over a mesh with one rank of each expert-parallel group."
                )
            ranks = ranks.view(-1, *[1] * inner.ndim) + inner.mesh - dist.get_rank()
            device, groups = inner.device_type, inner.get_all_groups()
        for group in (STATE.backend and STATE.backend.group, dist.group.WORLD):
            if group and tuple(dist.get_process_group_ranks(group)) == self.ranks:
                # Named after the groups, as torch's caches would confuse it with the mesh of an earlier setup().
                names = tuple(f"{dim}:{one.group_name}" for dim, one in enumerate([group, *groups]))
                return DeviceMesh.from_group([group, *groups], device, ranks, mesh_dim_names=names)
        return DeviceMesh(device, ranks, _init_backend=False)  # after shutdown(): enough to save, not to gather


def current_share() -> Share:
    """Return this rank's place in the group of `setup()`."""
    group = STATE.backend.group if STATE.backend else None
    return Share(tuple(dist.get_process_group_ranks(group)), group.rank()) if group else Share()


class _LocalExperts(DTensor):
    """A DTensor that is this rank's plain tensor in a file, as numbers, under an index and beside plain tensors."""

    @classmethod
    def of(cls, tensor: DTensor) -> Tensor:
        tensor.__class__ = cls
        return tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            mixed = any(tensor.dim() and not isinstance(tensor, DTensor) for tensor in tensors)
            if mixed or func in _ON_LOCAL:
                args, kwargs = tree_map_only(cls, _local, (args, kwargs))
            result = func(*args, **(kwargs or {}))
            alike = type(result) is DTensor and result.placements == (Shard(0),) and result.shape == tensors[0].shape
        return cls.of(result) if alike else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        place = _extent(self, 0)[0].start // len(_local(self))
        return _labelled(_local(self), place, self.device_mesh.size()).__reduce_ex__(protocol)


# The process that writes an asynchronous checkpoint must still see a DTensor.
ForkingPickler.register(
    _LocalExperts, lambda one: _distributed(_local(one), one.device_mesh, one.placements, one.shape).__reduce_ex__(2)
)


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def _labelled(tensor: Tensor, place: int, size: int) -> Tensor:
    tensor = tensor.detach()
    setattr(tensor, _LABEL, (place, size))
    return tensor


def _distributed(part: Tensor, mesh: DeviceMesh, placements: Sequence[Any], shape: Sequence[int]) -> DTensor:
    stride = torch.empty(tuple(shape), device="meta").stride()
    # Only for its description: given the part itself, from_local would copy one that FSDP has offloaded to the GPU.
    empty = DTensor.from_local(part.to("meta"), mesh, placements, shape=torch.Size(shape), stride=stride)
    return DTensor(part, empty._spec, requires_grad=False)


def _same_mesh(saved: DTensor, own: Tensor) -> bool:
    return isinstance(own, DTensor) and saved.device_mesh == own.device_mesh


def _extent(tensor: Tensor, first: int) -> list[range]:
    """Return the indices that this rank has of each dimension, where the tensor begins at expert `first`."""
    sizes, offsets = tuple(tensor.shape), (0,) * tensor.dim()
    if isinstance(tensor, DTensor):
        sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return [range(start, start + size) for start, size in zip((offsets[0] + first, *offsets[1:]), sizes, strict=True)]


def _covers(have: range, want: range) -> bool:
    return have.start <= want.start and want.stop <= have.stop


def _show(extent: list[range]) -> str:
    return "[" + ", ".join(f"{span.start}:{span.stop}" for span in extent) + "]"
