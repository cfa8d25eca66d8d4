"""Ranks on real GPUs: one each over NCCL, or two that share the only GPU over gloo."""

import importlib.util

import pytest
import torch

from epautotune.transports.importing import package_name
from tests.support.ranks import Ranks


@pytest.fixture(autouse=True)
def needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def needs_deep_ep():
    if not importlib.util.find_spec(package_name()):
        pytest.skip("needs DeepEP")


@pytest.fixture(scope="module")
def gpu_ranks():
    size = max((count for count in (2, 4, 8) if count <= torch.cuda.device_count()), default=0)
    pool = Ranks(size, {"TEST_GROUP_BACKEND": "nccl"}) if size else Ranks(2)
    yield pool
    pool.stop()
