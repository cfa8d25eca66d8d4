"""The four calls on DeepEP 2.x's buffer."""

import dataclasses
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.log import logger
from epautotune.space.settings import BufferSize, Setting
from epautotune.space.target import Target
from epautotune.transports.deepep_v2.spec import AUTOMATIC_QPS, HYBRID, OVERLAP, REDUCTION, modes_to_build
from epautotune.transports.installed import find_deep_ep, pristine
from epautotune.transports.protocol import DeepEPBackend, Payload, Pending, Received, Route, largest, pending


def _shape(target: Target, group: dist.ProcessGroup, device: torch.device) -> dict[str, int]:
    """Return the arguments that decide the buffer's bytes."""
    return {
        # The capacity is part of the layout, so all ranks need the same. This also creates the NCCL communicator.
        "num_max_tokens_per_rank": largest(target.token_capacity, group, device),
        "hidden": target.workload.hidden,
        "num_topk": target.workload.top_k,
        "use_fp8_dispatch": False,  # the backward dispatch is BF16
        **{name: target.options[name] for name in (HYBRID, REDUCTION)},
    }


class DeepEPV2(DeepEPBackend):
    @classmethod
    def facts(cls, target: Target, group: Any, device: torch.device) -> dict[str, int]:
        """Ask DeepEP for the bytes, since only NCCL knows which ranks share a node."""
        buffer_class: Any = find_deep_ep(target.transport.name).v2_class
        return {"buffer_bytes": int(buffer_class.get_buffer_size_hint(group, **_shape(target, group, device)))}

    def __init__(self, target: Target, group: dist.ProcessGroup, device: torch.device, size: BufferSize) -> None:
        super().__init__(target, group, device, size)
        buffer_class = self.installed.v2_class
        assert buffer_class is not None
        self._modes = modes_to_build(target)
        arguments = _shape(target, group, device) | self._modes
        self.buffer = pristine(buffer_class)(
            group, **arguments, num_allocated_qps=size.num_qps, explicitly_destroy=True
        )
        self.automatic_qps = self.buffer.num_allocated_qps
        if size.num_qps:
            least, most = AUTOMATIC_QPS[target.options[HYBRID]]
            module = sys.modules[self.buffer.get_theoretical_num_qps.__module__]  # 2.1 and 2.5 name it differently
            self.automatic_qps = largest(least if module.check_fast_rdma_atomic_support() else most, group, device)
        # The formula reads each host's link rates, so ranks can differ.
        facts = {"formula_sms": largest(self._formula(), group, device), "buffer_bytes": self.buffer.num_bytes}
        facts["automatic_qps"] = largest(self.automatic_qps, group, device)
        self.target = dataclasses.replace(target, num_nodes=self.buffer.num_rdma_ranks, facts=facts)

    def _qps(self, setting: Setting, num_sms: int) -> int:
        """Return a call's queue pairs. DeepEP's own choice grows with the allocation, which would skew the default."""
        if setting.num_qps or self.borrowed or self.buffer.num_allocated_qps == self.automatic_qps:
            return setting.num_qps
        return min(int(self.buffer.get_theoretical_num_qps(num_sms)), self.automatic_qps)

    def _formula(self) -> int:
        work = self.target.workload
        self.buffer.prefer_overlap_with_compute = self.target.options[OVERLAP]  # whatever it had to be built with
        try:
            return int(self.buffer.get_theoretical_num_sms(work.num_experts, work.top_k))
        except Exception as error:  # ZeroDivisionError where ibstat or nvidia-smi gives no rate
            if self.buffer.rank_idx == 0:
                num_sms = self.target.default().num_sms
                logger.warning("DeepEP's formula for num_sms failed (%r); the default is %d", error, num_sms)
            return 0
        finally:
            self.buffer.prefer_overlap_with_compute = self._modes[OVERLAP]

    def dispatch(
        self, x: Payload, topk_idx: Tensor, topk_weights: Tensor, setting: Setting, overlap: bool = False
    ) -> Pending[Received]:
        # Kernels are compiled for this bound, and a framework passes its own with each call.
        capacity = self.target.token_capacity if self.borrowed else self.buffer.num_max_tokens_per_rank
        self.check_capacity(len(topk_idx), capacity)
        rows, recv_idx, recv_weights, handle, event = self.buffer.dispatch(
            x,
            topk_idx=topk_idx.to(self.index_dtype, copy=True),  # the handle keeps it, and 2.5 will not copy it
            topk_weights=topk_weights,
            num_experts=self.target.workload.num_experts,
            num_max_tokens_per_rank=capacity,
            num_sms=setting.num_sms,
            num_qps=self._qps(setting, setting.num_sms),
            do_handle_copy=False,
            do_cpu_sync=True,
            async_with_compute_stream=overlap,
        )
        route = Route(handle, setting.num_sms, len(topk_idx), list(handle.num_recv_tokens_per_expert_list))
        received = Received(rows, torch.empty_like(recv_idx, dtype=torch.int64), recv_weights, route)

        def finish() -> None:
            if overlap:
                event.current_stream_wait()
            received.topk_idx.copy_(recv_idx)
            recv_weights.masked_fill_(recv_idx < 0, 0)  # V1 does this itself

        if overlap:
            return Pending(received, finish)
        finish()
        return Pending(received)

    def redispatch(self, x: Tensor, route: Route, setting: Setting, overlap: bool = False) -> Pending[Tensor]:
        rows, *_, event = self.buffer.dispatch(
            x,
            handle=route.handle,
            num_sms=route.num_sms,
            num_qps=self._qps(setting, route.num_sms),
            async_with_compute_stream=overlap,
        )
        return pending(rows, event, overlap)

    def combine(
        self, x: Tensor, route: Route, setting: Setting, topk_weights: Tensor | None = None, overlap: bool = False
    ) -> Pending[tuple[Tensor, Tensor | None]]:
        rows, weights, event = self.buffer.combine(
            x,
            route.handle,
            topk_weights=topk_weights,
            num_sms=route.num_sms,
            num_qps=self._qps(setting, route.num_sms),
            async_with_compute_stream=overlap,
        )
        return pending((rows, weights), event, overlap)

    def settle(self) -> None:
        self.buffer.barrier()
        super().settle()


BACKEND = DeepEPV2
