"""A framework in miniature, which uses DeepEP as the real ones do."""

import torch
import torch.distributed as dist


def routing(hidden, group=None, tokens=8):
    generator = torch.Generator().manual_seed(dist.get_rank())
    weights, chosen = torch.rand(tokens, 2 * dist.get_world_size(group), generator=generator).topk(2)
    x = torch.randint(-8, 8, (tokens, hidden), generator=generator).bfloat16()
    return x, chosen, weights, x * (1 + (chosen[:, :1] // 2 != chosen[:, 1:] // 2))


class V1:
    """Sizes its Buffer from `config`, or else from DeepEP's getters, and replaces it when they ask for more."""

    def __init__(self, config=None, hidden=256, buffer=None, group=None, tokens=8, **options):
        import deep_ep

        self.Buffer, self.config, self.hidden, self.options = deep_ep.Buffer, config, hidden, options
        self.buffer, self.fixed = buffer, buffer is not None
        self.group, self.tokens = group or dist.group.WORLD, tokens

    def get_buffer(self):
        if not self.fixed:
            shape = 2 * self.hidden, self.group.size()
            getters = self.Buffer.get_dispatch_config, self.Buffer.get_combine_config
            configs = [self.config or get(shape[1]) for get in getters]
            nvl = max(config.get_nvl_buffer_size_hint(*shape) for config in configs)
            rdma = max(config.get_rdma_buffer_size_hint(*shape) for config in configs)
            if self.buffer is None or self.buffer.num_nvl_bytes < nvl or self.buffer.num_rdma_bytes < rdma:
                self.buffer = self.Buffer(self.group, nvl, rdma, **self.options)
        return self.buffer

    def forward(self):
        x, chosen, weights, self.expected = routing(self.hidden, self.group, self.tokens)
        per_rank, per_node, per_expert, in_rank, _ = self.get_buffer().get_dispatch_layout(
            chosen, 2 * self.group.size()
        )
        self.rows, _, self.weights, _, self.handle, _ = self.buffer.dispatch(
            x, None, per_rank, per_node, in_rank, per_expert, chosen, weights, 1, 0, self.config
        )
        assert torch.equal(self.get_buffer().combine(self.rows, self.handle, config=self.config)[0], self.expected)
        return self

    def backward(self):
        rows = self.get_buffer().dispatch(
            routing(self.hidden, self.group, self.tokens)[0], handle=self.handle, config=self.config
        )[0]
        summed = self.get_buffer().combine(rows, self.handle, self.weights, None, self.config)[0]
        assert torch.equal(summed, self.expected)
        return self

    def step(self):
        return self.forward().backward()


class V2:
    """Passes `num_sms` to every call, or else DeepEP's formula."""

    def __init__(self, num_sms=0, **options):
        import deep_ep

        kind = getattr(deep_ep, "EPBuffer", None) or deep_ep.ElasticBuffer
        self.buffer = kind(dist.group.WORLD, num_max_tokens_per_rank=8, hidden=256, num_topk=2, **options)
        self.num_sms, self.experts = num_sms, 2 * dist.get_world_size()

    def _sms(self):
        return self.num_sms or self.buffer.get_theoretical_num_sms(self.experts, 2)

    def forward(self):
        x, chosen, weights, self.expected = routing(256)
        self.rows, _, self.weights, self.handle, _ = self.buffer.dispatch(
            x, chosen, weights, num_experts=self.experts, num_sms=self._sms()
        )
        assert torch.equal(self.buffer.combine(self.rows, self.handle, None, None, self._sms())[0], self.expected)
        return self

    def backward(self):
        rows = self.buffer.dispatch(routing(256)[0], handle=self.handle, num_sms=self._sms())[0]
        assert torch.equal(self.buffer.combine(rows, self.handle, self.weights, num_sms=self._sms())[0], self.expected)
        return self

    def step(self):
        return self.forward().backward()


class Hybrid:
    """Makes the permuting calls on a routing map, with 16 SMs for each op. `rows` makes them non-blocking."""

    def __init__(self, hidden=256, fused=False, rows=None, buffer=None):
        import deep_ep

        sms = {"num_sms_dispatch_api": 16, "num_sms_combine_api": 16}
        self.buffer = buffer or deep_ep.HybridEPBuffer(dist.group.WORLD, hidden, 8, 4, **sms)
        self.hidden, self.fused, self.capacity = hidden, fused, rows

    def _dispatch(self, **given):
        modes = {"fuse_permute_dispatch": self.fused, "non_blocking": self.capacity is not None}
        return self.buffer.dispatch_with_permute(hidden=self.x, num_of_experts_per_rank=4, **modes, **given)

    def _combine(self, rows, probs=None):
        summed, _ = self.buffer.combine_with_unpermute(
            hidden=rows, probs=probs, handle=self.handle, fuse_unpermute_combine=self.fused
        )
        assert torch.equal(summed, self.x * self.map.sum(1, keepdim=True))

    def forward(self):
        self.x, chosen, *_ = routing(self.hidden)
        self.map = torch.zeros(8, 4 * dist.get_world_size(), dtype=torch.bool).scatter(1, 2 * chosen, True)
        self.map[: 8 * dist.get_rank(), 1:] = False  # dropped, so that only rank 0 shows the top-k
        self.rows, self.probs, _, _, self.handle = self._dispatch(
            routing_map=self.map, probs=self.map.float(), num_permuted_tokens=self.capacity
        )
        self._combine(self.rows)
        return self

    def backward(self):
        self._combine(self._dispatch(handle=self.handle, num_permuted_tokens=len(self.rows))[0], self.probs)
        return self

    def step(self):
        return self.forward().backward()
