"""`verify` passes a sound layer, and names the place of each planted bug."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import epautotune
from epautotune import hook
from epautotune.cluster.job import expert_group
from epautotune.moe import experts
from epautotune.moe.router import Router
from epautotune.state import STATE
from epautotune.training.inputs import Text
from epautotune.training.verify import verify
from epautotune.transports.protocol import Pending
from tests.moe.support import logging_calls, run_on
from tests.support.deep_ep_env import CallLog
from tests.training.support import config_of, tuned_result

BF16 = {"mixed_precision_param": "bfloat16"}


def verdict(backend, plant=None, env=None, **tables):
    """The switches that passed; and of the failure its switch, loss scale, place and text."""
    config = config_of(backend, **tables)
    with logging_calls(env or {}), pytest.MonkeyPatch.context() as patch:
        hook.start(config, expert_group(config), compares=True)
        try:
            if plant:
                plant(patch)
            checks = list(verify(config, Text(config).batch(1, dist.get_rank(), dist.get_world_size()), 2**20))
        finally:
            epautotune.shutdown()
    passed = list(dict.fromkeys(check.switch.split(" against")[0] for check in checks if not check.failure))
    last = checks[-1]
    return passed, last.failure and (last.switch, last.loss_scale, last.failure.name, f"{last.failure} {last.advice}")


def agreed(results):
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize(
    ("job", "tables"),
    [
        ("torch-1", {"model": {"top_k": 1, "mlp_bias": True, "score_before_experts": True}}),
        ("torch-4", {"parallelism": {"expert_parallel_degree": 2}}),
        ("v1-2", {"deepep": {"fp8": True}}),
        ("v2-4", {"training": BF16, "model": {"mlp_bias": True}}),
    ],
)
def test_a_sound_layer_passes(ranks, job, tables):
    passed, failure = agreed(run_on(ranks, job, verdict, **tables))
    assert failure is None
    assert passed == ["expert-parallel", "tuned", "checkpointed (selective)", "checkpointed (full)"]


def padding_row_with_a_bias(patch):
    forward = experts.Experts.forward

    def padded(self, x, *routing):
        padding = F.silu(torch.full_like(self.b1[:1], torch.nan) + self.b1[:1]).sum().expand(1, x.shape[1])
        return torch.cat([forward(self, x, *routing), padding])[:-1]

    patch.setattr(experts.Experts, "forward", padded)


def test_padding_that_picks_up_a_bias_is_traced_to_the_bias(ranks):
    _, failure = agreed(run_on(ranks, "torch-2", verdict, padding_row_with_a_bias, model={"mlp_bias": True}))
    assert failure[:3] == ("expert-parallel against local experts", 1, "layers.1.moe.experts.b1")
    assert "not finite" in failure[3]


def recomputation_explodes_when_wide(patch):
    swiglu = experts.swiglu

    def exploding(gate, up):
        recomputing = torch._C._current_graph_task_id() != -1
        return swiglu(gate, up) * (100 if recomputing and gate.shape[1] > 32 else 1)

    patch.setattr(experts, "swiglu", exploding)


def test_a_recomputation_bug_shows_at_the_configs_own_width(ranks):
    def failure_at(width):
        tables = {"model": {"moe_inter_dim": width, "num_shared_experts": 0}, "activation_checkpoint": {"mode": "full"}}
        return agreed(run_on(ranks, "torch-2", verdict, recomputation_explodes_when_wide, **tables))[1]

    assert failure_at(32) is None
    assert failure_at(64)[:3] == ("checkpointed (full) against no checkpoint", 1, "layers.1.moe.experts.w2")


def compiled_divisions_overflow(patch):
    forward = Router.forward

    def divided(self, *args):
        topk_idx, weights = forward(self, *args)
        return topk_idx, weights / 1e36 / 1e-36 if torch.compiler.is_compiling() else weights

    patch.setattr(Router, "forward", divided)


@pytest.mark.slow
def test_an_overflow_under_compile_shows_at_the_raised_scale_and_is_bisected(ranks):
    compiling = {"enable": True, "backend": "aot_eager"}
    passed, failure = agreed(run_on(ranks, "torch-2", verdict, compiled_divisions_overflow, compile=compiling))
    assert passed[-1] == "compiled"  # at scale 1
    assert failure[:3] == ("compiled against eager", 2**20, "layers.1.moe.router.gate.weight")
    assert failure[3].endswith('eager_modules = ["moe.router"]')


def test_a_corrupt_row_in_the_backward_dispatch_is_traced_to_its_rank(ranks, tmp_path):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "cached": True, "rank": 1}, "kind": "corrupt"}])
    _, failure = agreed(run_on(ranks, "v1-2", verdict, env=log.env))
    assert failure[:3] == ("expert-parallel against local experts", 1, "layers.1.moe.experts.w2")
    assert "rank 1" in failure[3]


def one_row_is_its_neighbour(patch):
    redispatch = STATE.backend.redispatch

    def wrong(*args):
        rows = redispatch(*args).wait()
        if dist.get_rank() == 1:
            rows[-1] = rows[-2]
        return Pending(rows)

    patch.setattr(STATE.backend, "redispatch", wrong)


@pytest.mark.slow
def test_one_plausible_wrong_row_among_thousands_is_traced_to_its_token(ranks):
    tables = {"training": {"local_batch_size": 64, "seq_len": 32} | BF16, "model": {"n_layers": 1, "top_k": 6}}
    _, failure = agreed(run_on(ranks, "torch-2", verdict, one_row_is_its_neighbour, **tables))
    assert failure[:3] == ("expert-parallel against local experts", 1, "layers.0.moe.dispatch.topk_weights")
    assert "rank 1, token 2047" in failure[3]


def test_a_fault_of_the_tuned_settings_alone_is_blamed_on_them(ranks, tmp_path):
    when = {"event": "combine", "with_topk": True, "num_sms": 8}
    log = CallLog(tmp_path, faults=[{"when": when, "kind": "corrupt"}])
    passed, failure = agreed(run_on(ranks, "v1-2", verdict, env=log.env, deepep={"result": tuned_result(tmp_path)}))
    assert passed == ["expert-parallel"]
    assert failure[:3] == ("tuned against baseline", 1, "layers.1.moe.dispatch.x")


def test_the_baseline_is_compared_and_the_default_never_runs(ranks, tmp_path):
    log = CallLog(tmp_path)
    deepep = {"result": tuned_result(tmp_path), "num_sms": 32}
    assert agreed(run_on(ranks, "v1-2", verdict, env=log.env, deepep=deepep))[1] is None
    assert {call["num_sms"] for call in log.events("dispatch", "combine")} == {8, 32}
