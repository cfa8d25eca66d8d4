"""Trains torchtitan 0.2's `DeepEPMoE`, under its own expert parallelism."""

import importlib.util
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import parallelize_module

from tests.gpu.jobs import EXPERTS, HIDDEN, INNER, TOP_K, fit, joined, report

# torchtitan imports these, and this layer never calls into them.
for _name in ("datasets", "datasets.distributed", "tokenizers", "torch.utils.tensorboard"):
    sys.modules[_name] = mock.MagicMock()
if not importlib.util.find_spec("triton"):
    sys.modules["torchtitan.models.moe.kernels"] = mock.MagicMock()


def build():
    from torchtitan.distributed.expert_parallel import DeepEPExpertParallel
    from torchtitan.models.moe.moe import MoEArgs, build_moe

    args = MoEArgs(num_experts=EXPERTS, top_k=TOP_K, use_grouped_mm=False, load_balance_coeff=None)
    layer = build_moe(args, HIDDEN, INNER, "deepep").to("cuda", torch.bfloat16)
    parallelize_module(layer.experts, DeviceMesh.from_group(dist.group.WORLD, "cuda"), DeepEPExpertParallel())
    return layer


with joined():
    layer = build()
    report(losses=fit(layer, layer))
