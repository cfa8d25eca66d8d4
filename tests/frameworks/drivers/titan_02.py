"""`python -m torchtitan.train` of 0.2.x on CPU ranks, with small flavors."""

import dataclasses
import os
import runpy

from tests.frameworks.drivers.forking import fork_ranks
from tests.frameworks.drivers.titan_on_cpu import Batches, importing_torchtitan
from tests.support.clock import time_steps_by_calls

with importing_torchtitan():
    from torchtitan.models import deepseek_v3, qwen3


def _batches(job_config, **_):
    return Batches(job_config.training.local_batch_size, job_config.training.seq_len)


def _small(args, **changes):
    experts = dataclasses.replace(args.moe_args, num_experts=16, top_k=2, use_grouped_mm=False)
    return dataclasses.replace(args, vocab_size=256, moe_inter_dim=16, moe_args=experts, **changes)


for _models in (deepseek_v3, qwen3):
    _models.build_text_dataloader, _models.build_hf_tokenizer = _batches, None
deepseek_v3.deepseekv3_args["small"] = _small(
    deepseek_v3.deepseekv3_args["debugmodel"], n_layers=2, n_heads=2, inter_dim=32, kv_lora_rank=16
)
qwen3.qwen3_args["small"] = _small(qwen3.qwen3_args["debugmodel_moe"], n_layers=1)

if __name__ == "__main__":
    if fast_sms := os.environ.get("TEST_FAST_SMS"):
        time_steps_by_calls(int(fast_sms))
    fork_ranks(lambda: runpy.run_module("torchtitan.train", run_name="__main__"))
