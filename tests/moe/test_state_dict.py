"""Saving and loading the layer and its optimizer, within a layout of ranks and between layouts."""

import contextlib
import copy
import functools
import io
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import epautotune
from epautotune import InputError, MoE
from epautotune.log import logger
from tests.moe.support import error, randn, run_on

slow = pytest.mark.slow
MODEL = {"dim": 16, "num_experts": 12, "top_k": 3, "moe_inter_dim": 8, "num_shared_experts": 1, "mlp_bias": True}
MODEL |= {"load_balance_coeff": 0.05}
X = randn(0, 32, 16)
ADAM = functools.partial(torch.optim.Adam, lr=0.01)
# name: (ranks, expert-parallel degree, the dimension that FSDP shards the experts in)
LAYOUTS = {
    "1": (1, 1, None),
    "2": (2, 2, None),
    "4": (4, 4, None),
    "replicas": (4, 2, None),
    "fsdp": (4, 2, 0),
    "fsdp-columns": (4, 2, 1),
}


@contextlib.contextmanager
def started(degree=None, **model):
    parallelism = {"expert_parallel_degree": degree or dist.get_world_size()}
    deepep = {"backend": "torch", "num_tokens": len(X)}
    epautotune.setup({"model": MODEL | model, "parallelism": parallelism, "deepep": deepep})
    try:
        yield
    finally:
        epautotune.shutdown()


@functools.cache
def mesh_of_four():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("groups", "ep"))


def build(seed, shard_dim=None, make_optimizer=ADAM):
    torch.manual_seed(seed)
    layer = MoE()
    if shard_dim is not None:
        fully_shard(layer.experts, mesh=mesh_of_four()["groups"], shard_placement_fn=lambda _: Shard(shard_dim))
        fully_shard(layer, mesh=mesh_of_four()["ep"], reshard_after_forward=True)
    return layer, make_optimizer(layer.parameters())


def step(layer, optimizer):
    """Return the output before and after a step. All ranks have the same tokens, so each layout takes the same step."""
    y = layer(X)
    y.square().sum().backward()
    for parameter in layer.experts.parameters():
        parameter.grad /= len(layer.experts.share.ranks)
    optimizer.step()
    optimizer.zero_grad()
    layer.balance()
    with torch.no_grad():
        outputs = torch.stack([y, layer(X)])
    layer.tokens_per_expert.zero_()
    return outputs


def both(layer, optimizer, **options):
    state = get_state_dict(layer, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), state, strict=True))


def put(layer, optimizer, state, **options):
    dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(layer, optimizer, **dicts, options=StateDictOptions(**options))


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def save(_, layout, folder):
    with started(LAYOUTS[layout][1]):
        layer, optimizer = build(0, LAYOUTS[layout][2])
        for _ in range(2):
            step(layer, optimizer)
        assert layer.expert_bias.any()
        dcp.save({"model": layer.state_dict()}, checkpoint_id=folder / "plain")
        dcp.save(both(layer, optimizer), checkpoint_id=folder / "both")
        full = both(layer, optimizer, full_state_dict=True, cpu_offload=True)
        if dist.get_rank() == 0:
            torch.save(full, folder / "full.pt")
            dcp_to_torch_save(folder / "both", folder / "converted.pt")
        return step(layer, optimizer).numpy()


def load(_, layout, folder):
    """Return the outputs by way of loading. One that brings no optimizer state has only the first."""
    (_, degree, shard_dim), outputs = LAYOUTS[layout], {}
    with started(degree):
        layer, optimizer = build(1, shard_dim)
        dcp.load(state := {"model": layer.state_dict()}, checkpoint_id=folder / "plain")
        outputs["in place"] = step(layer, optimizer)[:1]

        layer, optimizer = build(1, shard_dim)
        dcp.load(state := both(layer, optimizer), checkpoint_id=folder / "both")
        put(layer, optimizer, state)
        own_file = through_a_file({"model": layer.state_dict(), "optimizer": optimizer.state_dict()})
        outputs["set_state_dict"] = step(layer, optimizer)

        layer, optimizer = build(1, shard_dim)
        layer.load_state_dict(own_file["model"])
        optimizer.load_state_dict(own_file["optimizer"])
        outputs["each rank's file"] = step(layer, optimizer)

        layer, optimizer = build(1, shard_dim)
        state = torch.load(folder / "converted.pt")["model"]
        if shard_dim is None:
            layer.load_state_dict(state)
        else:  # as for any module under FSDP
            set_model_state_dict(layer, state, options=StateDictOptions(full_state_dict=True))
        outputs["converted"] = step(layer, optimizer)[:1]

        layer, optimizer = build(1, shard_dim)
        put(layer, optimizer, torch.load(folder / "full.pt"), full_state_dict=True)
        outputs["full"] = step(layer, optimizer)

        layer, optimizer = build(1, shard_dim)
        state = torch.load(folder / "full.pt") if dist.get_rank() == 0 else {"model": {}, "optimizer": {}}
        if shard_dim is None:
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(layer, state["model"], options=options)  # set_state_dict skips an empty one
            set_optimizer_state_dict(layer, optimizer, state["optimizer"], options=options)
            outputs["broadcast"] = step(layer, optimizer)
    return {way: output.numpy() for way, output in outputs.items()}


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    @functools.cache
    def on(layout):
        folder = tmp_path_factory.mktemp("saved")
        return folder, torch.tensor(run_on(ranks, f"torch-{LAYOUTS[layout][0]}", save, layout, folder)[0])

    return on


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(("2", layout) for layout in ("1", "2", "4", "fsdp")),
        ("replicas", "1"),
        *(pytest.param("2", layout, marks=slow) for layout in ("replicas", "fsdp-columns")),
        *(pytest.param(*pair, marks=slow) for pair in (("1", "4"), ("fsdp", "2"), ("fsdp-columns", "1"))),
    ],
)
def test_a_saved_layer_gives_the_same_output_and_takes_the_same_step(ranks, saved, source, target):
    folder, expected = saved(source)
    for outputs in run_on(ranks, f"torch-{LAYOUTS[target][0]}", load, target, folder):
        errors = {way: error(torch.tensor(got), expected[: len(got)]) for way, got in outputs.items()}
        assert len(errors) >= 5
        assert max(errors.values()) < 1e-5, errors


def test_a_full_state_dict_is_that_of_a_layer_with_all_experts(saved):
    folder, expected = saved("2")
    layer = MoE(**MODEL, expert_parallel=False)
    layer.load_state_dict(torch.load(folder / "full.pt")["model"])
    assert error(layer(X), expected[0]) < 1e-5


def uneven_shards(_, folder):
    with started(2, num_experts=2, top_k=1):  # one expert for two ranks of FSDP
        layer, optimizer = build(0, 0)
        step(layer, optimizer)
        dcp.save(both(layer, optimizer), checkpoint_id=folder)
        full = copy.deepcopy(both(layer, optimizer, full_state_dict=True))
        expected = step(layer, optimizer)
        layer, optimizer = build(1, 0)
        dcp.load(state := both(layer, optimizer), checkpoint_id=folder)
        put(layer, optimizer, state)
        assert torch.equal(step(layer, optimizer), expected)
        put(layer, optimizer, full, full_state_dict=True)
        assert torch.equal(step(layer, optimizer), expected)


@slow
def test_fsdp_may_have_more_ranks_than_experts(ranks, tmp_path):
    run_on(ranks, "torch-4", uneven_shards, tmp_path)


def as_before(_):
    with started():
        layer, optimizer = build(0)
        step(layer, optimizer)
        state, w1 = layer.state_dict(), layer.experts.w1
        assert {type(parameter) for parameter in layer.parameters()} == {torch.nn.Parameter}
        assert layer.state_dict(keep_vars=True)["experts.w1"] is w1
        for saved in (state["experts.w1"], optimizer.state_dict()["state"][1]["exp_avg"]):
            assert type(saved) is DTensor and saved.shape == (12, 8, 16)
        assert torch.equal(state["experts.w1"].to_local(), w1)
        with torch.inference_mode():
            assert layer.state_dict()["experts.w1"].shape == (12, 8, 16)
        plain = safetensors.torch.load(safetensors.torch.save(layer.state_dict(keep_vars=True)))
        assert torch.equal(plain["experts.w1"], w1)

        copies = [copy.deepcopy(layer), through_a_file(layer, weights_only=False), build(1)[0]]
        copies[-1].load_state_dict(copy.deepcopy(state))
        del copies[0].experts.share  # as the release pickled it
        copies[0] = through_a_file(copies[0], weights_only=False)
        with torch.device("meta"):
            copies += [MoE(), MoE().to_empty(device="cpu")]
        copies[-2].load_state_dict(through_a_file(state), assign=True)
        copies[-1].tokens_per_expert.fill_(7)
        copies[-1].load_state_dict(state)
        moments = through_a_file(optimizer.state_dict())
        copies[-2] = copy.deepcopy(copies[-2])
        expected = step(layer, optimizer)
        for other in copies:
            assert not other.tokens_per_expert.any()
            (optimizer := ADAM(other.parameters())).load_state_dict(copy.deepcopy(moments))
            assert both(other, optimizer)["optimizer"]["state"]["experts.w1"]["exp_avg"].shape == (12, 8, 16)
            assert torch.equal(step(other, optimizer), expected)


def test_a_layer_goes_on_from_its_copies_and_files(ranks):
    run_on(ranks, "torch-2", as_before)


def wrapped(_, folder):
    def model(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(checkpoint_wrapper(MoE()), MoE(expert_parallel=False), MoE())
        return torch.compile(layers, backend="eager"), layers

    with started():
        outer, layers = model(0)
        dcp.save(both(outer, ADAM(outer.parameters())), checkpoint_id=folder)
        expected, (outer, layers) = layers(X), model(1)
        dcp.load(state := both(outer, optimizer := ADAM(outer.parameters())), checkpoint_id=folder)
        put(outer, optimizer, state)
        assert torch.equal(layers(X), expected)


def test_layers_are_saved_inside_a_model_and_its_wrappers(ranks, tmp_path):
    run_on(ranks, "torch-2", wrapped, tmp_path)


def factored(_, folder):
    with started():
        layer, optimizer = build(0, make_optimizer=torch.optim.Adafactor)
        step(layer, optimizer)
        dcp.save(both(layer, optimizer), checkpoint_id=folder)
        state = {"model": layer.state_dict(), "optimizer": optimizer.state_dict()}
        kept = copy.deepcopy(state), through_a_file(state)
        expected = step(layer, optimizer)
        dcp.load(state := both(layer, optimizer), checkpoint_id=folder)
        put(layer, optimizer, state)
        assert error(step(layer, optimizer), expected) < 1e-6  # the ranks' routers differ by rounding
        for state in kept:
            layer, optimizer = build(1, make_optimizer=torch.optim.Adafactor)
            layer.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            assert torch.equal(step(layer, optimizer), expected)


def test_an_optimizers_state_need_not_have_the_shape_of_its_parameter(ranks, tmp_path):
    run_on(ranks, "torch-2", factored, tmp_path)


def late_and_asynchronous(_, folder):
    with started(2):
        layer, _ = build(0)
        expected = MoE(expert_parallel=False)
        expected.load_state_dict(both(layer, ADAM(layer.parameters()), full_state_dict=True)["model"])
        dcp.async_save(layer.state_dict(), checkpoint_id=folder / "async").result()
        dcp.async_save(dict(layer.state_dict(keep_vars=True)), checkpoint_id=folder / "plain").result()
    dcp.save(layer.state_dict(), checkpoint_id=folder / "late")
    for name in ("async", "plain", "late"):
        whole = MoE(**MODEL, expert_parallel=False)
        dcp.load(whole.state_dict(), checkpoint_id=folder / name)
        assert torch.equal(whole(X), expected(X))


def test_an_asynchronous_save_and_one_after_shutdown_hold_all_experts(ranks, tmp_path):
    run_on(ranks, "torch-4", late_and_asynchronous, tmp_path)


def wrong_dicts(_, folder):
    rank = dist.get_rank()
    with started():
        layer, optimizer = build(0)
        step(layer, optimizer)
        before, state = layer.experts.w1.clone(), layer.state_dict()
        torch.save({"model": state, "optimizer": optimizer.state_dict()}, folder / f"{rank}.pt")
        dist.barrier()
        others = torch.load(folder / f"{1 - rank}.pt")
        with pytest.raises(RuntimeError, match="the file that it saved"):
            layer.load_state_dict(others["model"], strict=False)
        with pytest.raises(InputError, match="the file that it saved"):
            ADAM(layer.parameters()).load_state_dict(others["optimizer"])
        labelled = before.detach().clone()  # as release 18f8d8a wrote a rank's file
        labelled.epautotune_share = rank, 2
        layer.load_state_dict(state | {"experts.w1": through_a_file(labelled)})
        labelled.epautotune_share = 1 - rank, 2
        with pytest.raises(RuntimeError, match="the file that it saved"):
            layer.load_state_dict(state | {"experts.w1": through_a_file(labelled)})
        with pytest.raises(
            RuntimeError, match=r"\[3, 8, 16\], where all experts are \[12, 8, 16\] and this rank's \[6"
        ):
            layer.load_state_dict(state | {"experts.w1": torch.zeros(3, 8, 16)})
        with pytest.raises(RuntimeError, match="a state dict of all experts"):
            MoE(expert_parallel=False).load_state_dict(state)
        assert torch.equal(layer.experts.w1, before)

        with mock.patch.object(logger, "warning") as warning:
            layer.load_state_dict(through_a_file(layer.state_dict(keep_vars=True)))
            assert not warning.called
            first = copy.deepcopy(layer.state_dict(keep_vars=True)) if rank == 0 else {}
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(layer, first, options=options)

        layer, _ = build(0)
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(InputError, match="which hold different ones"):
            layer.state_dict()
    return [call.args[0] for call in warning.call_args_list]


def test_a_dict_that_cannot_be_right_is_refused_and_one_that_hardly_can_is_reported(ranks, tmp_path):
    first, second = run_on(ranks, "torch-2", wrong_dicts, tmp_path)
    assert not first
    assert ["loaded the same experts" in message for message in second] == [True]
