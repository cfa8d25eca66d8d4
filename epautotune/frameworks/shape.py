"""Turns a framework's buffer and dispatch into a config and a routing to tune with."""

import numpy as np
import torch

from epautotune.cluster.channel import Channel
from epautotune.cluster.hardware import total_bytes
from epautotune.config.schema import Config, Model
from epautotune.files import MB
from epautotune.transports.patch import BufferInfo, Dispatch

_ROOM_SHARE = 0.0125  # of a GPU's memory, for the buffer that serves all candidates


def config_for(
    switch: Config, info: BufferInfo, num_experts: int, top_k: int, device: torch.device, **deepep: object
) -> Config:
    """Make the config that a user would have written for this shape."""
    search = switch.deepep.search
    if search.max_buffer_mb is None and device.type == "cuda":
        search = search.model_copy(update={"max_buffer_mb": float(int(_ROOM_SHARE * total_bytes(device) / MB))})
    if "objective" not in search.model_fields_set and deepep.get("mode", switch.deepep.mode) == "training":
        search = search.model_copy(update={"objective": "step"})
    model = Model(dim=info.hidden, num_experts=num_experts, top_k=top_k, moe_inter_dim=switch.model.moe_inter_dim)
    config = Config(model=model, deepep=switch.deepep, origin=switch.origin)
    return config.with_deepep(backend=info.transport.name, isolate=True, search=search, **info.options, **deepep)


def states_baseline(switch: Config) -> bool:
    stated = switch.deepep
    return bool(stated.baseline or stated.num_sms or stated.nvl_buffer_size or stated.rdma_buffer_size)


def with_ids(call: Dispatch, routing_map: torch.Tensor, channel: Channel) -> Dispatch:
    """Turn a map into ids. Top-k is the most experts that a token of the group has, and the others get -1."""
    routing_map = routing_map.cpu()
    top_k = max(1, *channel.all_gather(max(routing_map.sum(1).tolist(), default=0)))
    chosen, ids = routing_map.byte().topk(top_k)
    return call._replace(top_k=top_k, topk_idx=ids.masked_fill(chosen == 0, -1))


def routing_of(call: Dispatch, num_tokens: int) -> np.ndarray | None:
    """Return the call's own routing at the tuned size, unless it has none that a top-k router could give."""
    if call.topk_idx is None or not len(call.topk_idx):
        return None
    ids = call.topk_idx.detach().cpu().numpy().astype(np.int64)
    ordered = np.sort(ids)
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any()
    usable = not repeats and ids.min() >= -1 and 0 <= ids.max() < call.num_experts
    return np.resize(ids, (num_tokens, call.top_k)) if usable else None
