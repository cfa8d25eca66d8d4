import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from epautotune.config.schema import Search
from epautotune.errors import InputError
from epautotune.measure.routing import Recording, make_routing
from epautotune.space.target import Workload


def everyone(workload, **search):
    return np.stack([make_routing(workload, Search(**search), rank) for rank in range(workload.num_ranks)])


def uniform_router(work, tokens=20000):
    """DeepSeek-V3's router on random scores."""
    scores = torch.rand(tokens, work.num_experts, generator=torch.Generator().manual_seed(1))
    if work.num_limited_groups < work.num_expert_groups:
        grouped = scores.view(tokens, work.num_expert_groups, -1)
        kept = grouped.topk(2).values.sum(-1).topk(work.num_limited_groups).indices
        scores = (grouped * torch.zeros(grouped.shape[:2]).scatter(1, kept, 1)[..., None]).flatten(1)
    return scores.topk(work.top_k).indices.numpy()


def spread(topk_idx, width):
    return np.mean([len(set(row)) for row in (topk_idx.reshape(-1, topk_idx.shape[-1]) // width).tolist()])


def check_load(topk_idx, work):
    load = np.bincount(topk_idx.ravel(), minlength=work.num_experts)
    assert abs(load - load.mean()).max() <= max(0.02 * load.mean(), 1)
    assert spread(topk_idx, 1) == work.top_k
    assert spread(topk_idx, work.num_experts // work.num_expert_groups) <= work.num_limited_groups


@pytest.mark.parametrize(
    "shape",  # experts, top-k, tokens, ranks, groups, kept groups
    [
        (256, 8, 4096, 8, 1, 1),
        (256, 8, 512, 16, 8, 4),
        (256, 8, 128, 64, 8, 4),
        (160, 6, 100, 32, 8, 3),
        (64, 6, 64, 16, 1, 1),
        (384, 8, 100, 48, 1, 1),
        (8, 2, 32, 2, 1, 1),
        (16, 1, 7, 4, 1, 1),
    ],
)
def test_round_robin_has_even_load_and_a_uniform_routers_traffic(shape):
    work = Workload(256, *shape)
    topk_idx, reference = everyone(work), uniform_router(work)
    check_load(topk_idx, work)
    for width in (work.local_experts, 8 * work.local_experts):
        assert spread(topk_idx, width) == pytest.approx(spread(reference, width), rel=0.05)
    assert (topk_idx[1] == make_routing(work, Search(), 1)).all()


@settings(max_examples=30)
@given(st.sampled_from([2, 4, 8]), st.integers(1, 6), st.integers(1, 8), st.integers(1, 60), st.integers(0, 3))
def test_load_is_even_for_any_shape(ranks, local, top_k, tokens, kept):
    experts = 4 * ranks * local
    groups, kept = (4, kept) if kept else (1, 1)
    assume(top_k <= kept * experts // groups)
    work = Workload(256, experts, top_k, tokens, ranks, groups, kept)
    check_load(everyone(work), work)


def test_skewed_routing_is_uneven_and_follows_its_seed():
    work = Workload(256, 64, 6, 1024, 4, 8, 3)
    first = everyone(work, routing="skewed")
    load = np.bincount(first.ravel(), minlength=64)
    assert load.max() > 2 * load.mean()
    assert spread(first, 8) <= 3
    assert (first == everyone(work, routing="skewed")).all()
    assert (first != everyone(work, routing="skewed", routing_seed=1)).any()


def test_a_recording_gives_its_typical_call_fitted_to_the_job(tmp_path):
    even, typical, lopsided = ([[0, 2], [1, 3]], [[0, 1], [0, 2]], [[0, 1], [0, 1]])
    calls = [np.array(call) for call in (lopsided, even, typical)]
    Recording.of([calls, [call[:1] for call in calls]], 4).save(tmp_path / "r.npz")
    routing = everyone(Workload(256, 4, 2, 3, 2), routing=str(tmp_path / "r.npz"))
    assert routing.tolist() == [[[0, 1], [0, 2], [0, 1]], [[0, 1], [-1, -1], [0, 1]]]
    with pytest.raises(InputError, match="recorded with 4 experts"):
        everyone(Workload(256, 8, 2, 3, 2), routing=str(tmp_path / "r.npz"))


@pytest.mark.parametrize("topk_idx", [np.array([{}], dtype=object), np.zeros((2, 2), int), np.full((1, 1, 1, 1), 4)])
def test_a_pickled_or_malformed_recording_is_refused(tmp_path, topk_idx):
    np.savez(tmp_path / "r.npz", format=1, topk_idx=topk_idx, num_experts=4)
    with pytest.raises(InputError, match="readable recording"):
        Recording.load(str(tmp_path / "r.npz"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int64", ">i4"])
def test_a_recording_of_any_integer_type_is_the_same_recording(tmp_path, dtype):
    table = np.arange(24, dtype=np.int32).reshape(1, 2, 6, 2) * 5
    np.savez(tmp_path / "own.npz", format=1, topk_idx=table.astype(dtype), num_experts=256)
    loaded = Recording.load(str(tmp_path / "own.npz"))
    workload = Workload(hidden=256, num_experts=256, top_k=2, num_tokens=6, num_ranks=2)
    assert loaded.digest == Recording(table, 256).digest
    assert loaded.routing(workload, 1, "own.npz").tolist() == table[0, 1].tolist()
