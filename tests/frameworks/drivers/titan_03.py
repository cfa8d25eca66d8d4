"""`python -m torchtitan.train` of 0.3 on CPU ranks, and the config functions that its --module finds here."""

import dataclasses
import inspect
import json
import runpy
from pathlib import Path

import torch
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from tests.frameworks.drivers.forking import fork_ranks
from tests.frameworks.drivers.titan_on_cpu import Batches, importing_torchtitan

with importing_torchtitan():
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.components.tokenizer import BaseTokenizer
    from torchtitan.models import qwen3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.qwen3.config_registry import qwen3_moe_deepep

from epautotune.frameworks.torchtitan import with_deepep


def _step_on_whole_batch(schedule, *, arg_mbs, kwarg_mbs, target_mbs, step=PipelineScheduleSingle.step, **options):
    """torchtitan 0.3 splits the microbatches itself, which only a newer torch accepts."""
    inputs = map(torch.cat, zip(*arg_mbs or [], strict=True))
    return step(schedule, *inputs, target=target_mbs and torch.cat(target_mbs), **options)


if "arg_mbs" not in inspect.signature(PipelineScheduleSingle.step).parameters:
    PipelineScheduleSingle.step = _step_on_whole_batch


@dataclasses.dataclass(kw_only=True, slots=True)
class _Data(BaseDataLoader.Config):
    def build(self, *, local_batch_size, seq_len, **_):
        return Batches(local_batch_size, seq_len)


@dataclasses.dataclass(kw_only=True, slots=True)
class _NoTokenizer(BaseTokenizer.Config):
    def build(self, **_):
        return None


def _small(moe_comm_backend):
    config = qwen3_moe_deepep()
    layers = qwen3._build_qwen3_moe_layers(
        fuse_qkv=True,
        n_layers=2,
        dim=256,
        n_heads=2,
        n_kv_heads=2,
        head_dim=128,
        moe_hidden_dim=16,
        num_experts=16,
        top_k=2,
        attn_backend="flex",
        rope=config.model_spec.model.layers[0].attention.rope,
        moe_comm_backend=moe_comm_backend,
    )
    for layer in layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # flex attention has no CPU backward
    config.model_spec.model.layers = layers
    for group in config.optimizer.param_groups:
        group.optimizer_kwargs["lr"] = 3e-3
    config.optimizer.implementation = "for-loop"
    config.dataloader, config.tokenizer = _Data(), _NoTokenizer()
    config.training.seq_len, config.training.steps = 16, 3
    config.parallelism.expert_parallel_degree = 2
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer torch
    return config


def plain():
    return _small("deepep")


def tuned():
    return with_deepep(plain(), **json.loads(Path("switch.json").read_text())["deepep"])


def without_deepep():
    return with_deepep(_small("standard"), autotune=True)


if __name__ == "__main__":
    fork_ranks(lambda: runpy.run_module("torchtitan.train", run_name="__main__"))
