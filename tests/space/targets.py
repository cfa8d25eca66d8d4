"""Targets and configs for the tests of the space."""

from epautotune.config.load import load_config
from epautotune.space.target import Gpu, Target, Workload
from epautotune.transports.registry import transport_named

B200 = Gpu("NVIDIA B200", 148)
TAGGED_RANKS = (2, 4, 8, 16, 32, 64, 128, 144, 160)
LATER_RANKS = tuple(sorted((*TAGGED_RANKS, 24, 48, 96)))


def target(ranks, release="1", backend="deepep-v1", gpu=B200, nodes=None, **workload):
    shape = {"hidden": 7168, "num_experts": 4 * ranks, "top_k": 8, "num_tokens": 4096, "num_ranks": ranks} | workload
    return Target(transport_named(backend), release, gpu, Workload(**shape), nodes or max(ranks // 8, 1))


def v1_setting(op, *values):
    """Build a setting from the arguments of DeepEP's `Config`, in their order."""
    names = ("num_sms", "nvl_chunk", "nvl_buffer", "rdma_chunk", "rdma_buffer")
    return transport_named("deepep-v1").setting(op, **dict(zip(names, values, strict=True)))


def config(deepep=None, **search):
    """The space takes the shape from the target, so any model serves."""
    return load_config({"model": {"dim": 1, "num_experts": 1, "top_k": 1}, "deepep": deepep, "deepep.search": search})
