"""A training script written against release 92e4835. It uses every exported name, with keywords."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import epautotune
from epautotune import (
    SAVED_OPS,
    EpautotuneError,
    InputError,
    MoE,
    Result,
    RunError,
    apply,
    combine,
    dispatch,
    load_result,
    record_routing,
    selective_contexts,
    setup,
    shutdown,
)
from tests.released import job


def train(folder):
    config = job.config("deepep-v1", result=str(job.FILES / "result-v1.json"), cache_dir=str(folder))
    with job.installation("deepep-v1", {}):
        try:
            result = setup(config=config, ep_group=dist.group.WORLD)
            assert isinstance(result, Result) and result.source == "file"
            assert setup(config).pair == result.pair
            with record_routing(path=folder / "routing.npz", max_calls=2):
                _exchange()
                _step()
        finally:
            shutdown()


def _exchange():
    x = torch.randn(6, 256, dtype=torch.bfloat16)
    one_on_each_rank = torch.tensor([[0, 7]] * 6)
    rows, idx, weights, handle = dispatch(x=x, topk_idx=one_on_each_rank, topk_weights=torch.ones(6, 2))
    assert (rows.shape, idx.shape, weights.shape, handle.counts.sum()) == ((12, 256), (12, 2), (12, 2), 12)
    assert torch.equal(combine(expert_output=rows, handle=handle), 2 * x)
    rows, _, _, handle = dispatch(x, one_on_each_rank, torch.ones(6, 2))
    assert torch.equal(combine(rows, handle, overlap=True).wait(plus=2 * x), 4 * x)


def _step():
    layer = MoE(
        dim=256,
        num_experts=8,
        top_k=2,
        moe_inter_dim=16,
        num_shared_experts=1,
        num_expert_groups=2,
        num_limited_groups=2,
        score_func="sigmoid",
        route_norm=True,
        route_scale=2.5,
        score_before_experts=True,
        load_balance_coeff=1e-3,
        mlp_bias=True,
        expert_parallel=True,
    ).bfloat16()
    x = torch.randn(2, 11, 256, dtype=torch.bfloat16, requires_grad=True)
    checkpoint(layer, x, use_reentrant=False, context_fn=selective_contexts).sum().backward()
    assert x.grad.any() and len(SAVED_OPS) > 0
    layer.balance(group=dist.group.WORLD)
    assert layer.expert_bias.any()
    layer.reset_parameters()
    assert not layer.expert_bias.any()
    assert MoE(256, 8, 2, moe_inter_dim=16, expert_parallel=False)(x.float()).shape == x.shape


def patch_a_framework(env):
    """Dispatch twice with the framework's own settings: first under `apply`, then after it is undone."""
    path = job.FILES / "result-v1.json"
    with job.installation("deepep-v1", env):
        with apply(result=load_result(path=path), warn_unused=False) as applied:
            assert applied.result.pair == load_result(path).pair
            _framework_dispatch()
        apply(str(path), warn_unused=False).undo()
        apply(path, warn_unused=False)()
        apply(path, warn_unused=False)
        shutdown()
        _framework_dispatch()


def _framework_dispatch():
    import deep_ep

    buffer = deep_ep.Buffer(dist.group.WORLD, 2**28, 0, explicitly_destroy=True)
    topk_idx = torch.tensor([[0, 7]] * 6)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_idx, 8)
    buffer.dispatch(
        torch.ones(6, 256, dtype=torch.bfloat16),
        topk_idx=topk_idx,
        topk_weights=torch.ones(6, 2),
        num_tokens_per_rank=per_rank,
        num_tokens_per_expert=per_expert,
        is_token_in_rank=in_rank,
        config=deep_ep.Config(10, 6, 256),
    )
    buffer.destroy()


def handle_errors(folder):
    with pytest.raises(InputError) as caught:
        load_result(folder / "absent.json")
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, EpautotuneError)
    assert issubclass(RunError, RuntimeError) and issubclass(RunError, EpautotuneError)
    assert (InputError.exit_code, RunError.exit_code) == (2, 1)
    assert epautotune.__version__[0].isdigit()
