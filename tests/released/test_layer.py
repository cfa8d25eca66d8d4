"""The state dicts that each rank saved with release 92e4835 still load."""

import torch
import torch.distributed as dist

import epautotune
from tests.released.job import FILES

MODEL = {"dim": 8, "num_experts": 4, "top_k": 2, "moe_inter_dim": 4, "mlp_bias": True, "load_balance_coeff": 0.01}


def resume():
    saved = torch.load(FILES / f"layer-rank{dist.get_rank()}.pt", weights_only=True)
    epautotune.setup({"model": MODEL, "deepep": {"backend": "torch", "num_tokens": 8}}, dist.group.WORLD)
    try:
        layer = epautotune.MoE()
        optimizer = torch.optim.Adam(layer.parameters())
        layer.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        y = layer(saved["x"])
        torch.testing.assert_close(y, saved["y"])
        y.square().sum().backward()
        optimizer.step()
        layer.balance()
        torch.testing.assert_close(layer(saved["x"]), saved["y_after_a_step"])
    finally:
        epautotune.shutdown()


def test_a_layer_and_its_optimizer_go_on_from_each_ranks_file(ranks):
    ranks(2).run(resume)
