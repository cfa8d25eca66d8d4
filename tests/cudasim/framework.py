"""A trainer that knows nothing of epautotune: one round trip through DeepEP, with DeepEP's own default settings."""

import importlib
import os

import torch
import torch.distributed as dist

from tests.cudasim.environment import RELEASES

TOKENS, HIDDEN, EXPERTS, TOP_K = 32, 256, 4, 2


def start_nccl():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))


def round_trip(capacity=TOKENS, **modes):
    api = os.environ["CUDASIM_API"]
    deep_ep = importlib.import_module(RELEASES[api].package)
    x = torch.randint(-8, 8, (TOKENS, HIDDEN), device="cuda").bfloat16()
    weights, chosen = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOP_K)
    if api == "hybrid":
        assert torch.equal(_through_hybrid_ep(deep_ep.HybridEPBuffer, x, chosen, weights, capacity), x * TOP_K)
        return
    if api == "v1":
        y = _through_v1(deep_ep.Buffer, x, chosen, weights)
    else:
        y = _through_v2(deep_ep.ElasticBuffer if api == "2.1" else deep_ep.EPBuffer, x, chosen, weights, modes)
    owners = chosen // (EXPERTS // dist.get_world_size())
    assert torch.equal(y, x * (1 + (owners[:, :1] != owners[:, 1:])))


def _through_hybrid_ep(kind, x, chosen, weights, capacity):
    buffer = kind(dist.group.WORLD, HIDDEN, capacity, EXPERTS // dist.get_world_size())
    rows, probs, *_, handle = buffer.dispatch_with_permute(
        hidden=x, topk_idx=chosen, topk_weights=weights, num_of_experts=EXPERTS
    )
    return buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)[0]


def _through_v1(kind, x, chosen, weights):
    size = dist.get_world_size()
    configs = kind.get_dispatch_config(size), kind.get_combine_config(size)
    num_bytes = max(config.get_nvl_buffer_size_hint(2 * HIDDEN, size) for config in configs)
    buffer = kind(dist.group.WORLD, num_bytes, explicitly_destroy=True)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(chosen, EXPERTS)
    layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=chosen, topk_weights=weights, **layout)
    y, *_ = buffer.combine(rows, handle)
    buffer.destroy()
    return y


def _through_v2(kind, x, chosen, weights, modes):
    shape = {"num_max_tokens_per_rank": TOKENS, "hidden": HIDDEN, "num_topk": TOP_K}
    buffer = kind(dist.group.WORLD, **shape, **modes, explicitly_destroy=True)
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=chosen, topk_weights=weights, num_experts=EXPERTS)
    y, *_ = buffer.combine(rows, handle)
    buffer.destroy()
    return y


if __name__ == "__main__":
    start_nccl()
    round_trip()
    dist.destroy_process_group()
