"""Finding steps, switching together and ending, in jobs that are only acted out."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from epautotune.search.steps import StepComparison
from epautotune.steps import boundaries
from tests.steps.acted import Job, overlapped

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
    "evaluation": lambda step: "f" * 20 * (step % 4 == 0) + "ffbbo",
    "no optimizer": lambda step: "ffbbs",
    "marks overrule hooks": lambda step: "ffbb" + "o" * (step > 0) + "ffbbos",
}


@pytest.fixture
def said(caplog):
    logger = logging.getLogger("epautotune")
    with mock.patch.object(logger, "handlers", [caplog.handler]), mock.patch.object(logger, "propagate", False):
        caplog.set_level(logging.INFO, "epautotune")
        yield lambda text: caplog.text.count(text)


@pytest.mark.parametrize("loop", LOOPS)
def test_two_groups_switch_between_the_same_steps_and_end_on_the_fastest(loop):
    with Job(groups=2) as job:
        assert job.run(LOOPS[loop]).ended_on == 8
    assert all(one == other and len(one) == 1 for one, other in job.ran)
    assert set().union(*(one for one, _ in job.ran)) == {8, 20, 32}
    assert job.steps.gain.value == pytest.approx(GAIN, abs=0.02)
    assert [result.pair.num_sms for result in job.saved] == [8]


def test_an_optimizer_that_steps_in_the_backward_pass_ends_no_step():
    found, weight = boundaries.Boundaries(), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    found.forward(8), found.backward(), weight.sum().backward()
    assert found.forward(8) is None
    found.backward(), optimizer.step(), found.close()
    assert found.forward(8).forwards == 2


@pytest.mark.parametrize("silent", [0, 1])
def test_a_group_whose_hook_never_fires_keeps_all_on_the_transfer_pick(silent, said):
    with Job(groups=2) as job:
        for _ in range(12):
            job.step(without=silent)
    assert job.ran[-4:] == [[{32}, {32}]] * 4
    assert job.steps.stopped and said("Call epautotune.step()") == 1


@pytest.mark.parametrize("skipping", [0, 1])
def test_a_hook_that_one_group_alone_skips_ends_the_comparison(skipping):
    with Job(groups=2) as job:
        for step in range(40):
            job.step(without=skipping if step == 5 else None)
        assert job.ended_on == 32 and "do not see the same steps" in job.steps.stopped


@pytest.mark.parametrize("passes", [5, 600])
def test_without_boundaries_the_transfer_pick_stays_and_that_is_said_once(passes, said):
    with Job(groups=2) as job:
        job.run(lambda step: "fb", passes)
        assert job.ranks[0].active == (passes == 5)
    assert all(groups == [{32}, {32}] for groups in job.ran)
    assert said("Call epautotune.step()") == 1 and job.saved[-1].steps.stopped


def test_equal_steps_keep_the_baseline_and_say_so(said):
    with Job(cost_s=lambda num_sms: 1.0) as job:
        assert job.run().ended_on == 20
    assert job.steps.gain is None and said("20 SMs. No gain: nothing beat the job's own setting") == 1


@pytest.mark.parametrize("max_steps", [1, 3, 6, 9])
def test_comparing_stays_within_max_steps_and_goes_on_once_that_is_raised(max_steps):
    with Job(max_steps=max_steps) as job:
        job.run()
    assert len(job.ran) - 1 == job.steps.count == max(max_steps, 2)  # the last one ran the choice
    with Job(max_steps=max_steps) as again:
        assert len(again.run().ran) == 3 and again.steps == job.steps
    with Job() as raised:
        assert raised.run().ended_on == 8 and raised.steps.count > job.steps.count


def test_a_job_that_ends_in_mid_comparison_goes_on(said):
    with Job(cache=False) as whole:
        whole.run()
    with Job() as first:
        first.run(most=len(whole.ran) - 3)
    assert said("is not over") == 1 and first.saved == []
    with Job() as second:
        assert second.run().ended_on == 8
    assert said("going on from step") == 1 and len(second.ran) < len(whole.ran)


def test_without_the_cache_nothing_is_kept(cache_dir):
    for _ in range(2):
        with Job(cache=False) as job:
            assert job.run().ended_on == 8 and len(job.ran) > 8
    assert not (cache_dir / "steps").exists()


def test_a_cache_that_cannot_be_written_is_named_once(cache_dir, said):
    cache_dir.mkdir(exist_ok=True)
    (cache_dir / "steps").touch()
    with Job() as job:
        assert job.run().ended_on == 8
    assert said("cannot be written") == 1


def test_an_error_in_the_statistics_leaves_no_rank_waiting(said):
    with Job(groups=2) as job:
        job.run(most=6)
        with mock.patch.object(StepComparison, "record", side_effect=ZeroDivisionError("planted")):
            assert job.run().ended_on == 32
    assert len(job.ran) == 8 and said("ZeroDivisionError: planted") == 1


def test_training_outlives_the_store():
    with Job() as job:
        job.run(most=6)
        for store in (job.store, job.ranks[0]._store):
            for method in (store.set, store.get, store.add, store.compare_set):
                method.side_effect = dist.DistNetworkError("gone")
        job.run()
    assert len(job.ran) == 7 and "store was lost" in job.steps.stopped


def test_a_comparison_that_is_given_up_at_any_step_leaves_all_ranks_on_one_setting():
    with Job(cache=False) as whole:
        whole.run()
    for steps in (5, 6, len(whole.ran) - 1):  # at the last, the deciding rank alone knows the winner
        with Job(cache=False) as job:
            job.run(most=steps)
        assert job.ended_on == 32


def test_a_capture_freezes_the_settings_and_later_starts_try_nothing(said):
    with Job() as job:
        job.run(most=6)
        before = job.ranks[0].pair.num_sms
        for stepper in job.ranks:
            stepper._device = torch.device("cuda")
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            job.step()
        assert job.ended_on == before and said("CUDA graph") == 1
    with Job() as again:
        assert again.run().ran == [[{32}]] * 3


def test_regular_steps_take_one_order_each_and_a_final_choice_leaves_no_hook():
    with Job() as job:
        job.run()
        assert job.ranks[1]._store.get.call_count <= len(job.ran) + 2
        assert not job.optimizers[0]._optimizer_step_post_hooks
