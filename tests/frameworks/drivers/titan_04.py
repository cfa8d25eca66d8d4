"""`python -m torchtitan.train` of 0.4 on CPU ranks, and the config functions that its --module finds here."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch._library import opaque_object

from tests.frameworks.drivers.forking import fork_ranks
from tests.frameworks.drivers.titan_on_cpu import Batches, importing_torchtitan

# The data libraries, and a kind of experts that needs a newer torch.
for _name in ("grain", "grain.python", "renderers", "renderers.configs", "torchtitan.models.common.dist_moe.runtime"):
    sys.modules[_name] = mock.MagicMock()

with importing_torchtitan():
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
    from torchtitan.components.tokenizer import BaseTokenizer
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.config.transform import TokenDispatcherTransform, apply_transforms
    from torchtitan.models.common.attention import InnerAttention
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher, HybridEPTokenDispatcher
    from torchtitan.models.qwen3 import flavors
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan.trainer import Trainer

    from epautotune.frameworks.torchtitan import with_deepep

TOKENS = 16
# All need a newer torch. The last only words an error of recomputation.
Decoder._apply_fsdp = lambda *args, **kwargs: None
vars(opaque_object).setdefault("CustomClassBase", opaque_object.OpaqueBase)
vars(torch._C).setdefault("_set_storage_data_ptr_access_error_msg", lambda *args: None)


class _Attention(InnerAttention):
    """0.4 has no attention with a backward pass on the CPU."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q, k, v, **_):
        heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)


@dataclasses.dataclass(kw_only=True, slots=True)
class _Data(BaseDataLoader.Config):
    def build(self, **_):
        for inputs, labels in Batches(1, TOKENS):
            yield TokenizedTrainingMicrobatch(
                input=inputs["input"][0],
                labels=labels[0],
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )


@dataclasses.dataclass(kw_only=True, slots=True)
class _NoTokenizer(BaseTokenizer.Config):
    def build(self, **_):
        return None


def _small():
    parallelism = ParallelismConfig(expert_parallel_degree=2)
    model = flavors.build_model_config("debugmodel_moe", seq_len=TOKENS, parallelism=parallelism)
    model.layers = flavors._build_qwen3_moe_layers(
        n_layers=2,
        dim=256,
        n_heads=2,
        n_kv_heads=2,
        head_dim=128,
        moe_hidden_dim=16,
        num_experts=16,
        top_k=2,
        attn_backend="flex",
        rope=model.layers[0].attention.rope,
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=True,
    )
    for layer in model.layers:
        layer.attention.inner_attention = _Attention.Config()
    model.local_compile_regions = []
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        metrics=MetricsProcessor.Config(log_freq=1),
        dataloader=_Data(),
        tokenizer=_NoTokenizer(),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-3, fused=False)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            max_context_length=TOKENS,
            steps=3,
            disable_cuda_graphs=True,
            dtype="bfloat16",
        ),
    )


def plain(dispatcher=DeepEPTokenDispatcher):
    transform = TokenDispatcherTransform(dispatcher=dispatcher, num_max_tokens_per_rank=TOKENS)
    return apply_transforms(_small(), [transform])


def tuned():
    return with_deepep(plain(), **json.loads(Path("switch.json").read_text())["deepep"])


def hybrid():
    config = plain(HybridEPTokenDispatcher)
    config.debug.seed = 0
    return config


def hybrid_tuned():
    return with_deepep(hybrid(), backend="hybrid-ep", **json.loads(Path("switch.json").read_text())["deepep"])


def without_deepep():
    config = _small()
    config.training.steps = 0  # gloo lacks the all-to-all that it would train on
    return with_deepep(config, autotune=True)


if __name__ == "__main__":
    fork_ranks(lambda: runpy.run_module("torchtitan.train", run_name="__main__"))
