"""`record_routing` around a framework's own DeepEP calls."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import epautotune
from epautotune.measure.routing import Recording
from epautotune.space.target import Workload
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import PatchPolicy
from epautotune.transports.registry import transport_named
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


class Counting(PatchPolicy):
    calls = 0

    def before_call(self, patch, op, buffer, call):
        self.calls += 1


def record_a_framework(release, path):
    with fresh_deep_ep(release):
        framework = (glue.V1() if release == "1" else glue.V2()).step()
        transport, policy = transport_named("deepep-v1" if release == "1" else "deepep-v2"), Counting()
        patch = transport.patch(transport, find_deep_ep(), policy)
        original = patch.kind.dispatch

        def layer(x):
            framework.forward()
            return x.sin()

        with Ops() as plain:
            framework.forward()
        with epautotune.record_routing(path):
            with Ops() as recorded:
                framework.forward()
            checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
            framework.backward()
        assert recorded.seen == plain.seen and patch.kind.dispatch is original
        assert np.array_equal(np.load(path)["topk_idx"][:, dist.get_rank()], [glue.routing(256)[1].numpy()] * 2)

        with epautotune.record_routing(path):  # a patch that comes inside the block outlasts it
            patch.install()
            framework.step()
        with epautotune.record_routing(path):
            framework.step()
        framework.step()
        patch.remove()
        assert policy.calls == 12
        with pytest.raises(epautotune.RunError, match="cannot be written"), epautotune.record_routing(path / "r"):
            framework.forward()


@pytest.mark.parametrize("release", ["1", "2.5"])
def test_a_framework_is_recorded_unseen_and_without_its_recomputation(ranks, tmp_path, release):
    ranks(2).run(record_a_framework, release, tmp_path / "r.npz")
    routing = Recording.load(tmp_path / "r.npz").routing(Workload(256, 4, 2, 16, 2), 1, "r.npz")
    assert routing.shape == (16, 2) and routing.min() >= 0


def record_stages(path):
    """Ranks 1 and 2 are one group and rank 3 another. Rank 0 is a dense stage."""
    rank = dist.get_rank()
    groups = [dist.new_group(members) for members in ([1, 2], [3])]
    config = {"model": {"dim": 256, "num_experts": 4, "top_k": 1}, "deepep": {"backend": "torch", "num_tokens": 4}}
    epautotune.setup(config, groups[rank // 3] if rank else None)
    with contextlib.ExitStack() as stack:
        stack.callback(epautotune.shutdown)
        with epautotune.record_routing(path):
            if rank:
                epautotune.dispatch(torch.ones(1, 256), torch.tensor([[rank]]), torch.ones(1, 1))


def test_each_group_writes_a_file_of_its_own_and_a_dense_stage_none(ranks, tmp_path):
    ranks(4).run(record_stages, tmp_path / "r.npz")
    assert (tmp_path / "r.npz").exists()
    assert sorted(np.load(file)["topk_idx"].flatten().tolist() for file in tmp_path.glob("r.*npz")) == [[1, 2], [3]]


def test_padding_and_calls_of_other_lengths_leave_a_routing_that_can_be_tuned_on():
    short, long = np.array([[0, 0], [1, 9], [2, 3]]), np.array([[0, 1]] * 9)
    routing = Recording.of([[short, short, long]], 4).routing(Workload(256, 4, 2, 6, 2), 0, "r.npz")
    assert routing.tolist() == [[0, -1], [1, -1], [2, 3]] * 2
