"""Saving and loading what differs from rank to rank: the experts, their copies, and optimizer state for either.

They are plain tensors of the local experts. Under one key on every rank, torch's distributed checkpoint would take them
for replicas and keep only one. So they are saved as DTensors, which say where each part belongs. The layer never meets
its copies and optimizers, and torch has no hook that sees them all, so `watch` wraps the places where they are saved.
"""

import collections
import contextlib
import functools
import inspect
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner, state_dict_saver
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.optim import LBFGS, Optimizer
from torch.utils._pytree import tree_map_only

from epautotune.cluster.channel import job_store
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.state import STATE

_LABEL = "epautotune_share"  # an attribute of a saved plain tensor: the index of its rank in the group, and their count
_SPLIT: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # experts, and the forms of their copies
_REMEDY = (
    "Give each rank the file that it saved. To change the number of ranks, use torch.distributed.checkpoint or a "
    "state dict of all experts"
)
_LOST = (
    "A checkpoint keeps ONLY ONE RANK'S VALUES of plain tensors, and some differ between ranks. Give copies of experts "
    "their parameters' shapes, and average the other gradients over the ranks."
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
            setattr(tensor := tensor.detach(), _LABEL, (self.place, len(self.ranks)))
            return tensor
        placements = Shard(0), *(tensor.placements if isinstance(tensor, DTensor) else ())
        shape = len(self.ranks) * len(tensor), *tensor.shape[1:]
        return _distributed(_local(tensor), self._mesh(tensor), placements, shape)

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
        elif [len(span) for span in have] != list(part.shape) or any(
            ours.start < its.start or its.stop < ours.stop for its, ours in zip(have, want, strict=True)
        ):
            raise InputError(f"{name} holds the part {have} of all experts, and this rank needs {want}. {_REMEDY}.")
        elif have != want:
            spans = (slice(ours.start - its.start, ours.stop - its.start) for its, ours in zip(have, want, strict=True))
            part = part[tuple(spans)].clone()  # a view that was assigned would keep all experts in memory
        return _distributed(part, own.device_mesh, own.placements, own.shape) if isinstance(own, DTensor) else part

    def state_from_saved(self, name: str, parameter: Tensor, present: object, saved: Tensor) -> Tensor:
        """Return this rank's part of an optimizer's state, which need not have the shape of its parameter."""
        own, dims = parameter, parameter.device_mesh.shape if isinstance(parameter, DTensor) else ()
        if isinstance(present, Tensor):
            own = present
        elif isinstance(saved, DTensor) and saved.device_mesh.shape == (len(self.ranks), *dims):
            own, shape = _local(saved), (len(saved) // len(self.ranks), *saved.shape[1:])
            if isinstance(parameter, DTensor):
                own = _distributed(own, parameter.device_mesh, saved.placements[1:], shape)
        elif _same_mesh(saved, parameter) or saved.dim() != parameter.dim() or len(saved) == 1:
            own = saved
        elif saved.shape[1:] != parameter.shape[1:]:
            own = torch.empty(len(parameter), *saved.shape[1:], device="meta")
        return self.from_saved(name, saved, own)

    def spans(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a DTensor over several ranks of the group."""
        return isinstance(tensor, DTensor) and len({*self.ranks} & {*tensor.device_mesh.mesh.flatten().tolist()}) > 1

    def warn_if_repeated(self, name: str, saved: Tensor, own: Tensor) -> None:
        """Warn if another rank has loaded the same values as other experts."""
        unlabelled = saved.shape == own.shape and not isinstance(saved, DTensor) and not hasattr(saved, _LABEL)
        if len(self.ranks) > 1 and unlabelled and not saved.is_meta and dist.is_initialized():
            key = f"loaded/{len(self.ranks)}/{name}/{_checksum([saved[:, 0]])}"
            if _first_word(key, str(self.place)) != str(self.place):
                logger.warning(f"%s: another rank loaded the same experts, so THE OTHERS MAY BE LOST. {_REMEDY}", name)

    def differs(self, topic: str, tensors: dict[str, Tensor]) -> bool:
        """Tell whether the group's first rank to ask had other values under these keys. All must ask; none waits."""
        word = f"{zlib.crc32(str([*tensors]).encode())} {_checksum(one.flatten()[:8] for one in tensors.values())}"
        first = _first_word(f"saved/{self.ranks[0]}/{len(self.ranks)}/{topic}", word, askers=len(self.ranks))
        return first != word and first.split()[0] == word.split()[0]

    def _mesh(self, tensor: Tensor) -> DeviceMesh:
        """Return a mesh of the group, followed by FSDP's dimensions if it shards `tensor`. Makes no collective call."""
        ranks, groups = torch.tensor(self.ranks, device="cpu"), []
        device = (STATE.backend.device if tensor.is_meta and STATE.backend else tensor.device).type
        if isinstance(tensor, DTensor):
            inner = tensor.device_mesh
            if self.spans(tensor):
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


def _checksum(tensors: Iterable[Tensor]) -> str:
    return str(zlib.crc32(str([one.tolist() for one in tensors]).encode()))


def _first_word(key: str, word: str, askers: int = 0) -> str:
    """Return the `word` of the first rank to use `key`. With `askers`, each so many calls start afresh."""
    with contextlib.suppress(RuntimeError):  # saving and loading do not need the store
        serial = (job_store().add(f"epautotune/{key}", 1) - 1) // askers if askers else 0
        return job_store().compare_set(f"epautotune/{key}/{serial}", "", word).decode()
    return word


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def _distributed(part: Tensor, mesh: DeviceMesh, placements: Sequence[Any], shape: Sequence[int]) -> DTensor:
    stride = torch.empty(tuple(shape), device="meta").stride()
    # Only for its description: given the part itself, from_local would copy one that FSDP has offloaded to the GPU.
    empty = DTensor.from_local(part.to("meta"), mesh, placements, shape=torch.Size(shape), stride=stride)
    return DTensor(part, empty._spec, requires_grad=False)


def _same_mesh(saved: Tensor, own: Tensor) -> bool:
    return isinstance(saved, DTensor) and isinstance(own, DTensor) and saved.device_mesh == own.device_mesh


def _extent(tensor: Tensor, first: int) -> list[range]:
    """Return the indices that this rank has of each dimension, where the tensor begins at expert `first`."""
    sizes, offsets = tuple(tensor.shape), (0,) * tensor.dim()
    if isinstance(tensor, DTensor):
        sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return [range(start, start + size) for start, size in zip((offsets[0] + first, *offsets[1:]), sizes, strict=True)]


def watch(experts: Any) -> None:
    """Have copies of these experts, and optimizer state for either, saved and loaded as the experts are."""
    if len(experts.share.ranks) > 1:
        _SPLIT[experts] = set()
        _wrap_torch()


@functools.cache
def _wrap_torch() -> None:
    def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        inner = getattr(owner, name)
        setattr(owner, name, functools.wraps(inner)(lambda *args, **kwargs: wrapper(inner, *args, **kwargs)))

    wrap(Optimizer, "state_dict", _save_optimizer)
    wrap(Optimizer, "load_state_dict", _load_optimizer)
    # A save has two entrances. The first comes before an asynchronous one moves to a process that has no layer.
    wrap(state_dict_saver, "_stateful_to_state_dict", lambda collect, state_dict: _with_joined(collect(state_dict)))
    wrap(state_dict_saver, "_save_state_dict", _save_checkpoint)
    wrap(DefaultLoadPlanner, "create_local_plan", _load_checkpoint)


def _copies(values: Iterable[object]) -> dict[int, Share]:
    """Return, by id, the tensors that have the shape of a rank's experts, or are flat and could hold them."""
    found: dict[int, Share] = {}
    tensors = [value for value in values if isinstance(value, Tensor)]
    vectors = [one for one in tensors if one.dim() == 1 and one.dtype.is_floating_point]
    for experts, seen in list(_SPLIT.items()):
        sizes, weight = {one.shape: one.numel() for one in experts.parameters()}, experts.w1.numel()
        shaped = [one for one in tensors if one.shape in sizes]
        flat = [one for one in vectors if len(one) >= weight or len(one) in sizes.values()]
        for form, alike in ("shaped", shaped), ("flat", flat):
            alike = [one for one in alike if not experts.share.spans(one)]
            if any(one.numel() >= weight for one in alike):
                seen.add(form)
            # A bias's shape may be any module's. It counts where the job copies weights too, or trains no weights.
            if form in seen or (form == "shaped" and not experts.w1.requires_grad):
                found |= dict.fromkeys(map(id, alike), experts.share)
    return found


def _joined(values: dict[str, Any]) -> dict[str, Tensor]:
    """Return the copies among `values` as DTensors. Flat ones are stacked, as their order suits no other group size."""
    shares = _copies(values.values())
    found = {key: value for key, value in values.items() if id(value) in shares}
    return {key: shares[id(one)].to_saved(one.detach()[None] if one.dim() == 1 else one) for key, one in found.items()}


def _with_joined(state_dict: dict[str, Any]) -> dict[str, Any]:
    values, paths = flatten_state_dict(state_dict)
    return unflatten_state_dict(values | joined, paths) if (joined := _joined(values)) else state_dict


class _Refusal(DefaultSavePlanner):
    """Fails where torch hands one rank's error to all."""

    def create_local_plan(self) -> NoReturn:
        raise InputError(_LOST)


def _save_checkpoint(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(save).bind(*args, **kwargs).arguments
    values, _ = flatten_state_dict(state_dict := _with_joined(call["state_dict"]))
    plain = {key: values[key] for key in sorted(values) if type(values[key]) in (Tensor, torch.nn.Parameter)}
    merges = dist.is_initialized() and not call.get("no_dist") and call.get("use_collectives", True)
    savers = set(dist.get_process_group_ranks(call.get("process_group") or dist.group.WORLD)) if merges else set()
    for share, size in {(experts.share, experts.w1.shape[1:].numel()) for experts in list(_SPLIT)}:
        if savers >= set(share.ranks):
            suspects = [(key, one) for key, one in plain.items() if not one.numel() % size]
            if share.differs(f"{size}/stacks", {key: one for key, one in suspects if one.dim() > 2}):
                call["planner"] = _Refusal()
            if share.differs(f"{size}/matrices", {key: one for key, one in suspects if one.dim() <= 2}):
                logger.warning(_LOST)  # only that, as a matrix may be any module's
    return save(**call | {"state_dict": state_dict})


def _load_checkpoint(plan: Callable[..., Any], planner: Any) -> Any:
    for key, joined in _joined(planner.state_dict).items():
        if getattr(planner.metadata.state_dict_metadata.get(key), "size", None) != planner.state_dict[key].shape:
            planner.state_dict[key] = joined
        elif joined.dim() == 3:
            logger.warning("%s holds one rank's experts. If all ranks saved under that key, THE REST ARE LOST", key)
    return plan(planner)


def _addresses(tensor: Tensor) -> range:
    return range(start := _local(tensor).data_ptr(), start + _local(tensor).nbytes if start else 0)


def _expert_state(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Any, Tensor, Share]]:
    """Yield the key in `saved`, the parameter and the share of the experts, their views and their copies."""
    own: dict[int, Share] = {}
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    places = [(one, _addresses(one)) for one in parameters]
    for experts in list(_SPLIT):  # asked anew each time, since FSDP and `to_empty` replace parameters
        for whole in experts.state_dict(keep_vars=True).values():
            span = _addresses(whole)
            inside = (one for one, at in places if one is whole or span.start <= at.start < at.stop <= span.stop)
            own |= dict.fromkeys(map(id, inside), experts.share)
    shares = own | _copies(one for one in parameters if one.dim() > 1 and id(one) not in own)
    keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
    for key, parameter in zip(keys, parameters, strict=False):  # torch reports a mismatch
        if id(parameter) in shares:
            yield key, parameter, shares[id(parameter)]


def _each_tensor(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Convert all tensors but counters, which are the same on every rank."""
    return tree_map_only(Tensor, lambda one: one if one.dim() <= 1 and one.numel() == 1 else convert(one), value)


def _save_optimizer(save: Callable[..., Any], optimizer: Optimizer) -> dict[str, Any]:
    saved = save(optimizer)
    for key, _, share in _expert_state(optimizer, saved):
        if isinstance(optimizer, LBFGS):
            raise InputError("LBFGS mixes all of a rank's parameters in its state. Give the experts another optimizer.")
        if key in saved["state"]:
            saved["state"][key] = _each_tensor(share.to_saved, saved["state"][key])
    return saved


def _load_optimizer(load: Callable[..., Any], optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    own: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for key, parameter, share in _expert_state(optimizer, state_dict):
        for kind, value in state_dict["state"].get(key, {}).items():
            name, present = f"the optimizer's {kind} of parameter {key}", optimizer.state.get(parameter, {}).get(kind)
            own[key][kind] = _each_tensor(functools.partial(share.state_from_saved, name, parameter, present), value)
    load(optimizer, state_dict | {"state": state_dict["state"] | own} if own else state_dict)
