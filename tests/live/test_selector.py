"""Finding steps, switching together and going home, in jobs that are only acted out."""

import logging
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from epautotune.cluster.channel import Notices, Orders
from epautotune.live.steps import StepCounter
from epautotune.search.guard import Guard
from tests.live.acted import Job, exposed, overlapped, tuned

GAIN = 1 - overlapped(8) / overlapped(20)
LOOPS = {
    "plain": lambda step: "ffbbo",
    "one layer": lambda step: "fbo",
    "three hooks": lambda step: "ffbbooo",
    "accumulation": lambda step: "ffbb" * 3 + "o",
    "one forward, one backward": lambda step: "ffffbbffbbbbo",
    "varying micro-batches": lambda step: "ffbb" * (1, 3, 2, 2, 4, 1, 1)[step % 7] + "o",
    "an overflow": lambda step: "ffbb" + "o" * (step != 6),
    "a hook while loading": lambda step: "o" * (step == 0) + "ffbbo",
    "a hook before the backward pass": lambda step: "ffobbo",
    "evaluation": lambda step: "n" * 20 * (step % 9 == 0) + "ffbbo",
    "frozen": lambda step: "nno",
    "frozen, with varying calls": lambda step: "n" * random.Random(step).randint(2, 5) + "o",
    "rollouts": lambda step: "n" * random.Random(step).randint(2, 20) + "ffbbo",
    "scoring after the backward pass": lambda step: "ffbb" + "n" * random.Random(step).randint(1, 3) + "o",
    "passes that get no backward pass": lambda step: "fffbbo",
    "a long first step": lambda step: "fb" * (600 if step == 0 else 2) + "o",
    "no optimizer": lambda step: "ffbbs",
    "marks overrule hooks": lambda step: "ffbb" + "o" * (step > 0) + "ffbbos",
}


@pytest.fixture
def said(caplog):
    logger = logging.getLogger("epautotune")
    with mock.patch.object(logger, "handlers", [caplog.handler]), mock.patch.object(logger, "propagate", False):
        caplog.set_level(logging.INFO, "epautotune")
        yield lambda level: sum(record.levelname == level for record in caplog.records)


@pytest.mark.parametrize("loop", LOOPS)
def test_two_groups_start_at_home_switch_together_and_end_on_the_fastest(loop):
    with Job(groups=2) as job:
        assert job.run(120, LOOPS[loop]).now == ("away", 8)
        assert job.steps.gain.value == pytest.approx(GAIN, abs=0.04)
    assert all(one == other for one, other in job.ran) and job.ran[:2] == [[{20}, {20}]] * 2
    assert set().union(*(one for one, _ in job.ran)) == {8, 20, 32}
    assert [result.pair.num_sms for result in job.saved] == [8]


def test_an_optimizer_that_steps_in_the_backward_pass_ends_no_step():
    counter, weight = StepCounter(), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    counter.forward(8, True), counter.backward(False), weight.sum().backward()
    assert counter.forward(8, True) is None
    counter.backward(False), optimizer.step(), counter.close()
    assert counter.forward(8, True) == 16


def test_an_optimizer_that_steps_between_a_pass_and_its_recomputation_ends_no_step():
    counter, weight, seen = StepCounter(), torch.ones(1, requires_grad=True), []
    main, second = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in range(2))

    def layer(x, first):
        counter.backward(True) if first else counter.forward(1, True)
        first.append(counter.step)
        seen.append(first)
        return x.exp()

    for _ in range(6):
        live = [checkpoint(layer, weight, [], use_reentrant=False)]
        for micro in range(4):
            live += [checkpoint(layer, weight, [], use_reentrant=False)] if micro < 3 else []
            live.pop(0).backward(), counter.backward(False), second.step()
        main.step()
    counter.close()
    assert counter.step == 5 and all(forward == again for forward, again in seen)


@pytest.mark.parametrize("silent", [0, 1])
def test_a_group_whose_hook_never_fires_stays_at_home(silent, said):
    with Job(groups=2, cost_s=exposed) as job:
        for _ in range(60):
            job.step(without=silent)
        assert job.now == ("home", 20) or {one.pair.num_sms for one in job.ranks} == {20}
    assert all(groups[silent] == {20} for groups in job.ran) and said("WARNING") == 1


@pytest.mark.parametrize("skipping", [0, 1])
def test_a_hook_that_one_group_alone_skips_costs_a_step_or_two(skipping):
    with Job(groups=2) as job:
        for step in range(60):
            job.step(without=skipping if step == 5 else None)
        assert job.now == ("away", 8)
    assert sum(one != other for one, other in job.ran) <= 2


@pytest.mark.parametrize("passes", [5, 20_000])
def test_without_steps_the_job_stays_at_home_and_that_is_said_once(passes, said):
    with Job(groups=2) as job:
        job.run(passes, lambda step: "fb")
    assert all(groups == [{20}, {20}] for groups in job.ran)
    assert said("WARNING") == 1 and job.saved[-1].steps.stopped and job.saved[-1].pair.num_sms == 20


@pytest.mark.parametrize("steps", range(3, 40, 3))
def test_an_evaluation_is_run_at_home_after_a_bounded_number_of_calls(steps):
    with Job(cost_s=exposed) as job:
        job.run(steps).run(2 * steps + 8, lambda step: "n")
        assert job.ran[-1] == [{20}] and job.now == ("home", 20) and job.steps.gain is None
        assert job.run().now == ("away", 32)


def test_when_steps_stop_being_seen_a_settled_job_goes_home():
    with Job() as job:
        assert job.run(200).now == ("away", 8)
        assert job.run(45, lambda step: "ffbb").now == ("home", 20)


def test_equal_steps_stay_at_home():
    with Job(cost_s=lambda num_sms: 1.0) as job:
        assert job.run().now == ("home", 20)
    assert job.steps.final and job.steps.gain is None and job.saved[-1].pair.num_sms == 20


@pytest.mark.parametrize("at", [30, 200, 555])
def test_a_choice_that_turns_slow_is_left_and_its_gain_withdrawn(at):
    with Job(groups=2, cost_s=exposed) as job:
        assert job.run(at).now == ("away", 32)
        job.cost_s = lambda num_sms: exposed(num_sms) + 2 * (num_sms == 32)
        job.run(55)
        assert job.ranks[0].state != "away" and job.steps.gain is None
        assert job.run(30).now == ("home", 20) and job.saved[-1].pair.num_sms == 20


def test_a_gain_that_fades_unnoticed_is_found_by_an_audit():
    with Job(cost_s=exposed) as job:
        job.run()
        job.cost_s = lambda num_sms: exposed(32) - 0.2 * (num_sms == 20)  # the choice's own time stays
        assert job.run(450).now == ("home", 20)


@pytest.mark.parametrize("max_steps", [1, 3, 6, 9])
def test_trials_stay_within_max_steps(max_steps):
    with Job(max_steps=max_steps) as job:
        assert job.run().now == ("home", 20) and job.steps.final
    assert all(step == [{20}] for step in job.ran[max(max_steps, 2) :])


def test_a_restart_proves_the_earlier_choice_and_searches_only_if_that_fails():
    with Job() as first:
        first.run()
    with Job() as again:
        assert again.run().now == ("away", 8)
    assert set().union(*(step[0] for step in again.ran)) == {8, 20} and again.steps.count < first.steps.count
    with Job(name="other") as named:
        assert 32 in set().union(*(step[0] for step in named.run().ran))
    with Job(cost_s=exposed) as changed:
        assert changed.run().now == ("away", 32)


def test_without_the_cache_nothing_is_kept(cache_dir):
    with Job(cache=False) as job:
        assert job.run().now == ("away", 8)
    assert not (cache_dir / "steps").exists()


def test_a_cache_that_cannot_be_written_is_named_once(cache_dir, said):
    cache_dir.mkdir(exist_ok=True)
    (cache_dir / "steps").touch()
    with Job() as job:
        assert job.run().now == ("away", 8)
    assert said("WARNING") == 1


def test_two_shapes_take_turns_one_after_the_other_and_each_gets_its_own_best():
    with Job(groups=2) as job:
        job.others, both = job.add_shape(tuned(1024)), []
        for _ in range(80):
            job.step("tffbbo")
            both.append((job.ranks[0].pair.num_sms, job.others[0].pair.num_sms, job.ranks[0].state))
        assert both[-1] == (8, 32, "away")
    assert {other for _, other, state in both if state == "trying"} == {20}


def test_an_error_in_the_statistics_sends_all_home(said):
    with Job(groups=2) as job:
        job.run(6)
        with mock.patch.object(Guard, "record", side_effect=ZeroDivisionError("planted")):
            assert job.run(6).now == ("home", 20)
    assert job.steps.stopped and said("WARNING") >= 1


@pytest.mark.parametrize("lost", [(Notices, "read"), (Orders, "agree")])
def test_training_outlives_the_store_at_home(lost):
    fault = {"side_effect": dist.DistNetworkError("gone")} if lost[0] is Notices else {"return_value": None}
    with Job(cost_s=exposed) as job:
        job.run(6)
        with mock.patch.object(*lost, **fault):
            assert job.run(6).now == ("home", 20) and job.steps.stopped


def test_going_home_waits_for_a_pass_that_may_be_recomputed():
    with Job(cost_s=exposed) as job:
        selector = job.run().ranks[0]
        selector.backward(recomputes=True)
        job.step("f" * 200)
        assert job.ran[-1] == [{32}]
        job.step("b" * 200 + "f")
        assert job.ran[-1] == [{20}]


def test_a_graph_is_captured_at_home_and_stays_there(said):
    with Job() as job:
        assert job.run().now == ("away", 8)
        with mock.patch("epautotune.live.selector.is_capturing", return_value=True):
            job.step()
        job.run(20)
    assert job.ran[-21:] == [[{20}]] * 21 and job.steps.gain is None and said("WARNING") == 1


def test_a_long_job_keeps_its_keys_and_rarely_listens():
    with Job() as job:
        keys = job.run(200).store.num_keys()
        with mock.patch.object(Orders, "agree", side_effect=lambda order: order) as agree:
            job.run(3000)
        assert job.store.num_keys() == keys and agree.call_count < 3000 / 25
        assert sum(step != [{8}] for step in job.ran[200:]) in range(5, 12)
