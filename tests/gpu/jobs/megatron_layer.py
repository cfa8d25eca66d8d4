"""Trains Megatron-Core's `MoELayer`, with its local spec and `flex` dispatcher. The argument is the back end."""

import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_config import TransformerConfig

from tests.gpu.jobs import EXPERTS, HIDDEN, INNER, TOP_K, fit, joined, report

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16.1 leaves it undefined without Transformer Engine

with joined():
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=INNER,
        moe_router_topk=TOP_K,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend="hybridep" if sys.argv[1] == "hybrid-ep" else "deepep",
        expert_model_parallel_size=dist.get_world_size(),
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
    )
    layer = MoELayer(config, get_moe_module_spec(use_te=False, num_experts=EXPERTS).submodules, layer_number=1).cuda()
    report(losses=fit(layer, lambda x: layer(x)[0]))
