"""Against the MoE blocks of Hugging Face transformers, with the same weights."""

import functools

import pytest
import torch
import torch.distributed as dist

from epautotune import MoE
from tests.moe.support import JOBS, TOKENS, assert_within, bound_of, layer_errors, randn, run_on, started

DEEPSEEK = {
    "num_experts": 16,
    "top_k": 4,
    "num_expert_groups": 4,
    "num_limited_groups": 2,
    "num_shared_experts": 2,
    "score_func": "sigmoid",
    "route_norm": True,
    "route_scale": 2.5,
    "load_balance_coeff": 1e-3,
}
QWEN = {"num_experts": 16, "top_k": 4, "route_norm": True}


def deepseek_block():
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3MoE

    sizes = {"hidden_size": 256, "moe_intermediate_size": 32, "n_routed_experts": 16, "n_shared_experts": 2}
    routing = {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    block = DeepseekV3MoE(DeepseekV3Config(**sizes, **routing, norm_topk_prob=True, experts_implementation="eager"))
    block.gate.e_score_correction_bias.copy_(randn(3, 16) / 8)
    return block


def qwen_block():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": 256, "moe_intermediate_size": 32, "num_experts": 16, "num_experts_per_tok": 4}
    return Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation="eager"))


def in_our_names(tensors):
    w1, w3 = tensors["experts.gate_up_proj"].chunk(2, 1)
    names = {"gate.weight": "router.gate.weight", "experts.down_proj": "experts.w2", "x": "x"}
    names["gate.e_score_correction_bias"] = "expert_bias"
    for theirs, ours in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
        names[f"shared_experts.{theirs}_proj.weight"] = f"shared_experts.{ours}.weight"
    renamed = {ours: tensors[theirs] for theirs, ours in names.items() if theirs in tensors}
    return {name: value.detach().numpy() for name, value in (renamed | {"experts.w1": w1, "experts.w3": w3}).items()}


@functools.cache
def reference(make_block, size):
    """In FP32, on the tokens of all ranks: the weights, the output and the gradients."""
    block = make_block()
    with torch.no_grad():
        for seed, parameter in enumerate(block.parameters(), 10):
            parameter.copy_(randn(seed, *parameter.shape) / 16)
    x = randn(1, size * TOKENS, 256).requires_grad_()
    y = block(x[None])[0]
    y.backward(randn(2, size * TOKENS, 256))
    grads = {name: parameter.grad for name, parameter in block.named_parameters()} | {"x": x.grad}
    return in_our_names(block.state_dict()), y.detach().numpy(), in_our_names(grads)


def check(backend, shape, weights, expected_y, expected_grads):
    size, rank = dist.get_world_size(), dist.get_rank()
    with started(backend, shape) as dtype:
        layer = MoE().to(dtype)
        state = {name: torch.tensor(value) for name, value in weights.items()}
        layer.load_state_dict({n: v.chunk(size)[rank] if n.startswith("experts.") else v for n, v in state.items()})
        x = randn(1, size * TOKENS, 256).chunk(size)[rank].to(dtype).requires_grad_()
        y = layer(x)
        y.backward(randn(2, size * TOKENS, 256).chunk(size)[rank].to(dtype))
        grads = {name: torch.tensor(value) for name, value in expected_grads.items()}
        return layer_errors(layer, y, x, torch.tensor(expected_y), grads)


@pytest.mark.parametrize("job", ["torch-1", *JOBS])
@pytest.mark.parametrize(
    ("make_block", "shape"), [(deepseek_block, DEEPSEEK), (qwen_block, QWEN)], ids=["dsv3", "qwen3"]
)
def test_outputs_and_gradients_match(ranks, job, make_block, shape):
    pytest.importorskip("transformers")
    assert_within(run_on(ranks, job, check, shape, *reference(make_block, int(job[-1]))), bound_of(job))
