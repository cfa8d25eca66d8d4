"""`hybrid_ep_cpp` as of d28bd67: the test double's runtime, on the device and on the current stream."""

import copy
import dataclasses
import functools

import torch
import torch.distributed as dist

from tests.cudasim.device import host, is_cuda, run_on_current_stream, to_device
from tests.cudasim.extension import wire
from tests.cudasim.extension.binding import bound
from tests.double.deep_ep import _hybrid_config
from tests.double.deep_ep._call import Call
from tests.double.deep_ep._hybrid_config import HybridEpConfigInstance, TokenType
from tests.double.deep_ep._hybrid_runtime import Handle, Runtime
from tests.double.deep_ep._rules import ABORT

__all__ = [
    "UINT8",
    "UINT16",
    "Configurer",
    "ExtendedMemoryAllocator",
    "HandleImpl",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
]
UINT16, UINT8 = TokenType


class ExtendedMemoryAllocator:
    def detect_accessible_ranks(self, process_group):
        mine = torch.tensor([dist.get_rank() // wire.ranks_per_host()], device="cuda")
        hosts = [torch.empty_like(mine) for _ in range(process_group.size())]
        dist.all_gather(hosts, mine, process_group)
        return sum(other.equal(mine) for other in hosts)


class Configurer(_hybrid_config.Configurer):
    def _round_up_capacity(self, config):
        """Only later builds do, so here a combine chunk that does not divide it fails to compile."""


class HandleImpl:
    __slots__ = (*Handle.__slots__, "row_id_map")

    def __init__(self):
        self.num_permuted_tokens, self.padded_tokens_per_expert, self.fresh = -1, None, False


def _on_host(name, tensor):
    Call("binding").need(tensor is None or is_cuda(tensor), f"{name} is on the GPU", ABORT)
    return None if tensor is None else host(tensor).detach()


class HybridEPBuffer:
    @bound
    def __init__(self, *args, **kwargs):
        torch.cuda.synchronize()
        self._runtime = Runtime(*args, **kwargs)
        self._memory = to_device(torch.zeros(1))  # every call writes it, so two that overlap race

    @bound
    def update_buffer(self, config: HybridEpConfigInstance):
        if reallocated := self._runtime.update_buffer(config):
            torch.cuda.synchronize()
        return reallocated

    @bound
    def metadata_preprocessing(self, *, routing_map: torch.Tensor, **options):
        plan = self._runtime.metadata_preprocessing(routing_map=_on_host("routing_map", routing_map), **options)
        blocking, handle = not options.get("non_blocking"), HandleImpl()
        for name in Handle.__slots__:
            value = getattr(plan, name)
            pinned = blocking and name in ("num_dispatched_tokens_tensor", "padded_tokens_per_expert")
            setattr(handle, name, to_device(value) if isinstance(value, torch.Tensor) and not pinned else value)
        handle.row_id_map = handle.dense_to_expert_map
        handle.sparse_to_dense_map.plan = plan  # as this release's tuple leaves out some of what the double needs
        run_on_current_stream([routing_map], [self._memory, handle.sparse_to_dense_map], "the scan")
        if blocking and options.get("enable_permute"):
            torch.cuda.current_stream().synchronize()
        return handle

    @bound
    def _move(self, call, *, handle: HandleImpl, **arguments):
        inputs = {name: arguments[name] for name in ("hidden", "probs", "scaling_factor") if name in arguments}
        plan = dataclasses.replace(
            handle.sparse_to_dense_map.plan,
            config=copy.copy(handle.config),
            num_permuted_tokens=handle.num_permuted_tokens,
            fresh=handle.fresh,
        )
        arguments |= {name: _on_host(name, tensor) for name, tensor in inputs.items()}
        results = getattr(self._runtime, call)(handle=plan, **arguments)
        results = tuple(None if result is None else to_device(result) for result in results)
        run_on_current_stream([*inputs.values(), handle.sparse_to_dense_map], [self._memory, *results], call)
        return results

    dispatch = functools.partialmethod(_move, "dispatch")
    combine = functools.partialmethod(_move, "combine")
    dispatch_with_permute = functools.partialmethod(_move, "dispatch_with_permute")
    combine_with_unpermute = functools.partialmethod(_move, "combine_with_unpermute")
