import functools
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import epautotune
from epautotune import InputError, RunError
from epautotune.config.load import load_config
from epautotune.moe.experts import Experts
from epautotune.state import STATE
from epautotune.training.decoder import Decoder, units_of
from epautotune.training.inputs import Text, shard_degree, trainable
from epautotune.training.loop import train
from tests.moe.support import logging_calls, run_on
from tests.support.deep_ep_env import CallLog
from tests.training.support import config_of, tuned_result

inductor = pytest.mark.inductor
slow = pytest.mark.slow
BF16 = {"mixed_precision_param": "bfloat16"}


def steps(backend, env=None, **tables):
    """The losses and the gradient norms."""
    config = config_of(backend, **tables)
    with logging_calls(env or {}):
        epautotune.setup(config)
        try:
            done = list(train(config, Text(config), torch.device("cpu")))
            assert not STATE.handles
        finally:
            epautotune.shutdown()
    return [step.loss for step in done], [step.grad_norm for step in done]


@functools.cache
def on_one_rank():
    return run_on(None, "torch-1", steps, training={"local_batch_size": 4, "steps": 4})[0]


def degrees(ep, replicate=None, shard=None):
    keys = ("expert_parallel_degree", "data_parallel_replicate_degree", "data_parallel_shard_degree")
    return {key: value for key, value in zip(keys, (ep, replicate, shard), strict=True) if value}


@pytest.mark.parametrize(
    ("job", "parallelism", "mode"),
    [
        ("torch-2", degrees(2), "none"),
        ("torch-4", degrees(2), "none"),
        ("torch-2", degrees(2, shard=-1), "selective"),
        ("torch-4", degrees(2, shard=4), "full"),
        ("torch-4", degrees(2, replicate=2), "none"),
        pytest.param("torch-4", degrees(4, replicate=2, shard=2), "none", marks=slow),
        pytest.param("torch-4", degrees(1, replicate=2, shard=2), "none", marks=slow),
        pytest.param("torch-4", degrees(2, replicate=4), "none", marks=slow),
    ],
    ids=str,
)
def test_every_layout_takes_the_same_steps_as_one_rank(ranks, job, parallelism, mode):
    """Adam hides a wrong scale of the experts' gradients from the loss, but the norm shows it."""
    tables = {"training": {"local_batch_size": 4 // int(job[-1]), "steps": 4}, "activation_checkpoint": {"mode": mode}}
    results = run_on(ranks, job, steps, parallelism=parallelism, **tables)
    assert all(result == results[0] for result in results)
    for got, expected in zip(results[0], on_one_rank(), strict=True):
        assert got == pytest.approx(expected, rel=2e-5)
    assert min(on_one_rank()[1]) > 1  # so clipping was at work


def test_bf16_follows_fp32_replicated_and_sharded(ranks):
    training = {"steps": 4} | BF16
    for parallelism in (degrees(2), degrees(2, shard=2)):
        losses, _ = run_on(ranks, "v1-2", steps, parallelism=parallelism, training=training)[0]
        assert 1e-6 < largest_gap(losses, on_one_rank()[0]) < 0.03


def largest_gap(losses, expected):
    return max(abs(got - wanted) for got, wanted in zip(losses, expected, strict=True))


@pytest.mark.slow
def test_tuned_and_default_settings_give_the_same_losses_bit_for_bit(ranks, tmp_path):
    log = CallLog(tmp_path)
    default = run_on(ranks, "v1-2", steps, training=BF16)[0]
    assert run_on(ranks, "v1-2", steps, log.env, training=BF16, deepep={"result": tuned_result(tmp_path)})[0] == default
    calls = {(call["event"], call["num_sms"], call["nvl_chunk"]) for call in log.events("dispatch", "combine")}
    assert calls == {("dispatch", 8, 7), ("combine", 8, 3)}
    assert not log.events("violation")
    assert default[0][-1] < default[0][0] - 1.5


@functools.cache
def eager_losses(ranks, job, precision):
    return run_on(ranks, job, steps, training={"mixed_precision_param": precision})[0][0]


@pytest.mark.parametrize(
    ("job", "precision", "mode", "compiling", "shard", "bound"),
    [
        ("torch-2", "float32", "selective", None, None, 0),
        ("torch-2", "float32", "full", None, None, 0),
        pytest.param("v1-2", "bfloat16", "full", None, None, 0, marks=slow),
        pytest.param("v2-4", "bfloat16", "full", None, None, 0.03, marks=slow),
        pytest.param("torch-2", "float32", "selective", [], 2, 2e-4, marks=inductor),
        pytest.param("torch-2", "float32", "selective", ["router"], None, 2e-4, marks=inductor),
        pytest.param("v1-2", "bfloat16", "none", [], None, 0.03, marks=inductor),
    ],
    ids=str,
)
def test_15_steps_stay_close_to_eager(ranks, job, precision, mode, compiling, shard, bound):
    """`compiling` is None, or the modules to keep eager."""
    tables = {
        "training": {"mixed_precision_param": precision},
        "activation_checkpoint": {"mode": mode},
        "compile": {"enable": compiling is not None, "eager_modules": compiling or []},
        "parallelism": degrees(None, shard=shard),
    }
    gap = largest_gap(run_on(ranks, job, steps, **tables)[0][0], eager_losses(ranks, job, precision))
    print(f"largest gap: {gap:.2g}")  # the docs quote it
    assert gap <= bound


def poison_step_3(backend):
    forward, calls, updates = Experts.forward, [], []

    def poisoned(self, *args):
        calls.append(self)
        if len(calls) == 5 and dist.get_rank() == 1:
            self.w3.register_hook(lambda grad: grad * math.inf)
        return forward(self, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError) as caught:
        patch.setattr(Experts, "forward", poisoned)
        handle = register_optimizer_step_pre_hook(lambda *_: updates.append(1))
        try:
            steps(backend)
        finally:
            handle.remove()
    return str(caught.value), len(updates)


def test_a_non_finite_gradient_on_one_rank_stops_all_before_the_update(ranks):
    for message, updates in run_on(ranks, "torch-2", poison_step_3):
        assert "step 3" in message and "layers.0.moe.experts.w3" in message
        assert updates == 2


@pytest.mark.parametrize(
    ("name", "routed_billions"),
    [("deepseek_v3_16b", 14.9), ("deepseek_v3_671b", 687.7), ("qwen3_30b_a3b", 29.0), ("gpt_oss_20b", 19.1)],
)
def test_the_real_shapes_build_on_the_meta_device(name, routed_billions):
    config = trainable(load_config(Path(__file__).parents[2] / "configs" / f"{name}.toml"))
    with torch.device("meta"):
        model = Decoder(config, expert_parallel=False)
    routed = sum(parameter.numel() for moe in model.moes for parameter in moe.experts.parameters())
    assert routed / 1e9 == pytest.approx(routed_billions, abs=0.1)


def test_eager_modules_split_only_the_blocks_that_hold_them():
    with torch.device("meta"):
        model = Decoder(config_of("torch"), expert_parallel=False)
    compiled = ["attention_norm", "attention", "moe_norm", "moe.experts", "moe.shared_experts"]
    expected = {"layers.0": True, "layers.1.moe.router": False} | {f"layers.1.{name}": True for name in compiled}
    assert units_of(model, True, ["layers.1.moe.router"]) == expected
    assert units_of(model, True, ["layers"]) == units_of(model, False) == {"layers.0": False, "layers.1": False}


@pytest.mark.parametrize(
    ("check", "tables", "message"),
    [
        (trainable, {"parallelism": {"tensor_parallel_degree": 2}}, "tensor_parallel_degree = 2"),
        (trainable, {"parallelism": {"context_parallel_degree": 2}}, "context_parallel_degree = 2"),
        (trainable, {"parallelism": {"pipeline_parallel_degree": 2}}, "pipeline_parallel_degree = 2"),
        (trainable, {"deepep": {"mode": "inference"}}, "deepep.mode"),
        (trainable, {"model": {"vocab_size": 100}}, "vocab_size"),
        (lambda config: shard_degree(config, 4), {"parallelism": degrees(2, 3)}, "replicate_degree = 3"),
        (lambda config: shard_degree(config, 4), {"parallelism": degrees(2, 1, 2)}, "shard_degree = 2"),
        (trainable, {"compile": {"enable": True, "backend": "fast"}}, "backend.*fast"),
        (trainable, {"compile": {"enable": True, "eager_modules": ["ruoter"]}}, "ruoter.*moe.router"),
        (Text, {"training": {"dataset_path": "/nowhere.txt"}}, "dataset_path.*/nowhere.txt"),
        (Text, {"training": {"dataset_path": "/dev/null"}}, "dataset_path.*/dev/null"),
    ],
)
def test_what_cannot_be_trained_is_refused(check, tables, message):
    with pytest.raises(InputError, match=message):
        check(config_of("torch", **tables))


def test_num_tokens_alone_sets_the_batch():
    config = trainable(load_config({"model": {"dim": 8, "num_experts": 2, "top_k": 1}, "deepep": {"num_tokens": 1200}}))
    assert (config.training.local_batch_size, config.training.seq_len) == (3, 400)


def test_a_text_shorter_than_a_sequence_repeats(tmp_path):
    path = tmp_path / "short.txt"
    path.write_text("abé", encoding="utf-16")
    for row in Text(config_of("torch", training={"dataset_path": str(path)})).batch(1, 0, 1).tolist():
        assert len(row) == 17
        assert bytes(row) in "abé".encode() * 6
