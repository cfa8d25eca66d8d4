"""One dispatch and combine on DeepEP alone. The arguments are the back end, and `gloo` or `nccl`."""

import sys

import deep_ep
import torch
import torch.distributed as dist

from tests.gpu.jobs import EXPERTS, HIDDEN, TOKENS, TOP_K, joined, report


class RoundTrip:
    """Sends rows to their experts and back. With `static`, the host never waits, so a CUDA graph can hold it."""

    def __init__(self, backend):
        size, self.hybrid = dist.get_world_size(), backend == "hybrid-ep"
        self.weights, self.chosen = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOP_K)
        if self.hybrid:
            self.buffer, self.copies = deep_ep.HybridEPBuffer(dist.group.WORLD, HIDDEN, 512, EXPERTS // size), TOP_K
            return
        configs = deep_ep.Buffer.get_dispatch_config(size), deep_ep.Buffer.get_combine_config(size)
        num_bytes = max(config.get_nvl_buffer_size_hint(2 * HIDDEN, size) for config in configs)
        self.buffer, owners = deep_ep.Buffer(dist.group.WORLD, num_bytes), self.chosen // (EXPERTS // size)
        self.copies = 1 + (owners[:, :1] != owners[:, 1:])

    def __call__(self, x, static=False):
        routing, most = {"topk_idx": self.chosen, "topk_weights": self.weights}, TOKENS * dist.get_world_size()
        if self.hybrid:
            sizes = {"num_permuted_tokens": most * TOP_K, "non_blocking": True} if static else {}
            rows, probs, *_, handle = self.buffer.dispatch_with_permute(
                hidden=x, num_of_experts=EXPERTS, **routing, **sizes
            )
            return self.buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)[0]
        per_rank, _, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(self.chosen, EXPERTS)
        layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
        rows, *_, handle, _ = self.buffer.dispatch(x, **routing, **layout, num_worst_tokens=most * static)
        return self.buffer.combine(rows, handle)[0]


def whole_numbers():
    """Rows whose sums are exact in BF16."""
    return torch.randint(-8, 8, (TOKENS, HIDDEN), device="cuda").bfloat16()


if __name__ == "__main__":
    with joined(sys.argv[2]):
        trip, x = RoundTrip(sys.argv[1]), whole_numbers()
        report(exact=torch.equal(trip(x), x * trip.copies))
