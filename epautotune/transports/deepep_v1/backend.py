"""The four calls on DeepEP V1's `Buffer`."""

import functools
from typing import Any

import torch
from torch import Tensor

from epautotune.errors import RunError
from epautotune.space.settings import Setting
from epautotune.transports.deepep_v1.spec import FABRIC, config_keywords, fabric_keyword, size_of
from epautotune.transports.installed import pristine
from epautotune.transports.protocol import DeepEPBackend, Payload, Pending, Received, Route, pending


class DeepEPV1(DeepEPBackend):
    @functools.cached_property
    def _configs(self) -> dict[Setting, Any]:
        return {}

    def build(self) -> None:
        if self.buffer is None:
            fabric = {fabric_keyword(self.installed) or FABRIC: True} if self.target.options[FABRIC] else {}
            # Keywords, since releases differ in the order. A destructor would run its collective whenever it liked.
            self.buffer = pristine(self.installed.module.Buffer)(
                self.group, *self.size[:2], num_qps_per_rank=self.size.num_qps, explicitly_destroy=True, **fabric
            )

    def _config(self, setting: Setting) -> Any:
        if setting not in self._configs:
            # DeepEP checks neither the RDMA bytes nor, on the host, the queue pairs.
            if self.size.covering(needed := size_of(self.target, setting)) != self.size:
                raise RunError(f"{setting} needs {needed}, and the Buffer has {self.size}.")
            self._configs[setting] = self.installed.module.Config(*config_keywords(setting).values())
        return self._configs[setting]

    def dispatch(
        self, x: Payload, topk_idx: Tensor, topk_weights: Tensor, setting: Setting, overlap: bool = False
    ) -> Pending[Received]:
        self.build()
        config, topk_idx = self._config(setting), topk_idx.to(self.index_dtype)
        layout = self.buffer.get_dispatch_layout(topk_idx, self.target.workload.num_experts)
        per_rank, per_node, per_expert, is_token_in_rank, _ = layout
        rows, recv_idx, recv_weights, counts, handle, event = self.buffer.dispatch(
            x,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=is_token_in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=topk_idx,
            topk_weights=topk_weights,
            config=config,
            async_finish=overlap,
        )
        route = Route(handle, setting.num_sms, len(topk_idx), list(counts))
        if recv_idx.dtype != torch.int64:
            with event:  # widening reads the ids, so they must have arrived
                pass
            recv_idx = recv_idx.long()
        return pending(Received(rows, recv_idx, recv_weights, route), event, overlap)

    def redispatch(self, x: Tensor, route: Route, setting: Setting, overlap: bool = False) -> Pending[Tensor]:
        config = self._config(setting.replace(num_sms=route.num_sms))
        rows, *_, event = self.buffer.dispatch(x, handle=route.handle, config=config, async_finish=overlap)
        return pending(rows, event, overlap)

    def combine(
        self, x: Tensor, route: Route, setting: Setting, topk_weights: Tensor | None = None, overlap: bool = False
    ) -> Pending[tuple[Tensor, Tensor | None]]:
        config = self._config(setting.replace(num_sms=route.num_sms))
        rows, weights, event = self.buffer.combine(
            x, route.handle, topk_weights=topk_weights, config=config, async_finish=overlap
        )
        return pending((rows, weights), event, overlap)

    def settle(self) -> None:
        # One more launch on DeepEP's own stream; this one is local and takes no settings.
        nowhere = torch.full((1, 1), -1, dtype=self.index_dtype, device=self.device)
        self.buffer.get_dispatch_layout(nowhere, self.target.workload.num_experts)
        super().settle()


BACKEND = DeepEPV1
