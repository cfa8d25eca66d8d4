"""Master weights, moving averages and optimizer state come back bit for bit from a distributed checkpoint."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import keystr, tree_flatten_with_path

from epautotune import InputError, MoE
from epautotune.log import logger
from tests.moe.support import randn, run_on
from tests.moe.test_state_dict import ADAM, LAYOUTS, X, build, started, through_a_file

NAMES = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
OPTIMIZERS = {name: getattr(torch.optim, name) for name in NAMES}
OPTIMIZERS |= {"SGD": functools.partial(torch.optim.SGD, momentum=0.9)}


def masters_of(layer):
    return {name: weight.detach().clone().float().requires_grad_() for name, weight in layer.named_parameters()}


def step(optimizer, seed):
    """The gradients depend only on each value, so that every layout takes the same step."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach() * seed + 0.5
    optimizer.step()


def job(layout, seed, under_fsdp):
    """Return what a job saves, and its optimizers. Each has master weights of its own."""
    layer, _ = build(seed, LAYOUTS[layout][2])
    state = {"model": layer.state_dict(), "keep_vars": layer.state_dict(keep_vars=True)}
    state["average"] = [weight.detach() * 0.5 for weight in layer.parameters()]
    state["average of a state dict"] = {name: value * 0.5 for name, value in layer.state_dict().items()}
    state["averaged model"] = AveragedModel(build(seed)[0]).state_dict()
    optimizers = {}
    for name, make in OPTIMIZERS.items():
        state[f"{name}'s masters"] = masters = masters_of(layer)
        optimizers[name] = make(masters.values(), lr=0.01)
    if under_fsdp:
        del optimizers["Rprop"]  # which torch cannot step on DTensors
    optimizers["only biases"] = ADAM([one for name, one in masters_of(layer).items() if ".b" in name])
    for optimizer in optimizers.values():
        step(optimizer, seed + 1)
    return layer, state, optimizers


def held(state, optimizers):
    """Return this rank's values, with each DTensor whole."""
    state = state | {name: list(optimizer.state.values()) for name, optimizer in optimizers.items()}
    leaves = tree_flatten_with_path(state)[0]
    whole = {keystr(path): one.full_tensor() if isinstance(one, DTensor) else one for path, one in leaves}
    return {key: one.detach().clone().numpy() for key, one in whole.items()}


def save(_, layout, folder, under_fsdp):
    with started(LAYOUTS[layout][1]):
        _layer, state, optimizers = job(layout, 0, under_fsdp)
        dcp.save(state | {name: one.state_dict() for name, one in optimizers.items()}, checkpoint_id=folder)
        return held(state, optimizers)


def load(_, layout, folder, under_fsdp):
    with started(LAYOUTS[layout][1]):
        _layer, state, optimizers = job(layout, 1, under_fsdp)
        dcp.load(state | optimizers, checkpoint_id=folder)
        return held(state, optimizers)


def of_all_experts(by_rank, layout):
    group = by_rank[: LAYOUTS[layout][1]]
    split = {key for key, one in group[0].items() if one.ndim and len(one) == 12 // len(group)}
    return {key: b"".join(rank[key].tobytes() for rank in (group if key in split else group[:1])) for key in group[0]}


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("2", "2"),
        ("2", "4"),
        ("2", "1"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in (("fsdp", "4"), ("1", "fsdp"))),
    ],
)
def test_copies_and_their_optimizers_resume_bit_for_bit(ranks, tmp_path, source, target):
    def run(function, layout):
        by_rank = run_on(ranks, f"torch-{LAYOUTS[layout][0]}", function, layout, tmp_path, "fsdp" in (source, target))
        return of_all_experts(by_rank, layout)

    saved, loaded = run(save, source), run(load, target)
    assert len(saved) > 400
    assert [key for key in saved if saved[key] != loaded[key]] == []


FORMS = {
    "factored": lambda layer: torch.optim.Adafactor(masters_of(layer).values()),
    "one flat buffer": lambda layer: ADAM([torch.cat([one.detach().flatten() for one in layer.experts.parameters()])]),
    "each flat": lambda layer: ADAM([one.detach().flatten().clone() for one in layer.experts.parameters()]),
    "a view of each expert": lambda layer: ADAM([*layer.experts.w1.detach(), *layer.experts.b1.detach()]),
}


def other_form(_, form, folder, saving):
    with started():
        layer, _ = build(saving)
        step(optimizer := FORMS[form](layer), 1 + saving)
        if saving:
            dcp.save({"optimizer": optimizer}, checkpoint_id=folder)
        else:
            try:
                dcp.load({"optimizer": optimizer}, checkpoint_id=folder)
            except dcp.CheckpointException:
                return "refused"
        return {key: one.tobytes() for key, one in held({}, {"optimizer": optimizer}).items()}


@pytest.mark.parametrize("form", FORMS)
def test_state_in_another_form_resumes_on_its_own_degree_and_is_refused_on_others(ranks, tmp_path, form):
    saved = run_on(ranks, "torch-2", other_form, form, tmp_path, True)
    assert saved[0] != saved[1]
    assert run_on(ranks, "torch-2", other_form, form, tmp_path, False) == saved
    assert run_on(ranks, "torch-4", other_form, form, tmp_path, False) == ["refused"] * 4


def beside_plain_modules(_, folder):
    gc.collect()  # earlier tests' layers, whose weights were copied
    with started(moe_inter_dim=5):
        for options in ({"foreach": True}, {"fused": True}):
            torch.manual_seed(0)
            model = torch.nn.Sequential(MoE(), torch.nn.Linear(16, 6))  # whose weight has the shape of experts.b2
            optimizer, before = ADAM(model.parameters(), **options), copy.deepcopy(list(model.parameters()))
            model(X).square().sum().backward()
            for name, parameter in model.named_parameters():
                if ".experts." not in name:
                    dist.all_reduce(parameter.grad)
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=True) > 0
            optimizer.step()
            assert not any(map(torch.equal, before, model.parameters()))
        with mock.patch.object(logger, "warning") as warning:
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
        assert not warning.called
        sizes = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        assert sizes["model.1.weight"].size == sizes[f"optimizer.state.{len(before) - 2}.exp_avg"].size == (6, 16)


def test_plain_modules_train_and_are_saved_as_without_the_layer(ranks, tmp_path):
    run_on(ranks, "torch-2", beside_plain_modules, tmp_path)


def beyond_repair(_, folder):
    gc.collect()
    dcp.save({"master": randn(dist.get_rank(), 6, 7, 16)}, checkpoint_id=folder)  # with no layer, torch keeps one
    with started(moe_inter_dim=7):
        layer, optimizer = build(0, make_optimizer=torch.optim.LBFGS)
        with mock.patch.object(logger, "warning") as warning:
            dcp.load({"master": masters_of(layer)["experts.w1"].detach()}, checkpoint_id=folder)
        assert warning.call_count == 1
        optimizer.step(lambda: step(ADAM(layer.parameters()), 1) or 0.0)
        with pytest.raises(InputError, match="LBFGS"):
            optimizer.state_dict()
        with pytest.raises(dcp.CheckpointException, match="shapes"):
            dcp.save({"transposed": layer.experts.w1.detach().transpose(0, 1).clone()}, checkpoint_id=folder / "no")
        assert not (folder / "no" / ".metadata").exists()
        dcp.save({f"rank{dist.get_rank()}": randn(dist.get_rank(), 7, 6, 16)}, checkpoint_id=folder / "own keys")
        alone = dist.new_group([0])
        for value in (1.0, 2.0) if dist.get_rank() == 0 else ():  # one rank's saves lose nothing
            dcp.save({"own": torch.full((7, 6, 16), value)}, checkpoint_id=folder / str(value), process_group=alone)
        with mock.patch.object(logger, "warning") as warning:
            dcp.save({"reshaped": layer.experts.w1.detach().flatten(0, 1).clone()}, checkpoint_id=folder)
        return warning.call_count


def test_a_checkpoint_that_loses_experts_is_refused_or_if_in_doubt_reported(ranks, tmp_path):
    assert sum(run_on(ranks, "torch-2", beyond_repair, tmp_path)) == 1


def own_files(_):
    with started():
        layer, _ = build(0)
        first, second = (ADAM(masters_of(layer).values()) for _ in range(2))
        step(first, 1)
        second.load_state_dict(through_a_file(first.state_dict()))
        return [{key: one.tobytes() for key, one in held({}, {"": each}).items()} for each in (first, second)]


def test_an_optimizer_of_master_weights_resumes_from_each_ranks_file(ranks):
    for saved, loaded in run_on(ranks, "torch-2", own_files):
        assert saved and saved == loaded
