"""A patch under a policy whose settings change from one step to the next."""

import contextlib
import copy
from unittest import mock

import pytest

from epautotune.results.format import Result
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import PatchPolicy
from epautotune.transports.registry import transport_named
from tests.frameworks import glue
from tests.frameworks.scenes import play
from tests.frameworks.winners import V1, V2, changed

# Few SMs, many SMs, and as many with other knobs.
CHOICES = {
    "deepep-v1": [changed(V1, num_sms=4), changed(V1, num_sms=64), changed(V1, num_sms=64, nvl_chunk=5)],
    "deepep-v2": [changed(V2, num_sms=4), changed(V2, num_sms=64, num_qps=140), changed(V2, num_sms=64, num_qps=5)],
}
RELEASES = pytest.mark.parametrize(
    ("backend", "release"), [("deepep-v1", "1"), ("deepep-v2", "2.1"), ("deepep-v2", "2.5")]
)


@contextlib.contextmanager
def patched(backend, reserved=3):
    """Yield the policy, and a function that makes it answer one of `CHOICES`, or None."""
    pairs = [Result.model_validate(result).pair for result in CHOICES[backend]]
    policy, transport = mock.Mock(PatchPolicy), transport_named(backend)
    policy.room_for.return_value = pairs[:reserved]
    policy.give_up_backend.return_value = None
    policy.make.side_effect = lambda op, buffer, call, proceed: proceed()

    def choose(index):
        policy.settings.return_value = None if index is None else pairs[index]

    patch = transport.patch(transport, find_deep_ep(backend), policy)
    patch.install()
    try:
        yield policy, choose
    finally:
        patch.remove()


def framework_for(backend):
    return glue.V1() if backend == "deepep-v1" else glue.V2()


def calls_of(ranks, tmp_path, function, backend, release):
    """Return rank 0's knobs, call by call. Each rank must have built one buffer."""
    played = play(
        ranks(2), tmp_path, function, backend, release=release, **({} if release == "1" else {"ranks_per_host": 1})
    )
    assert len(played.log.events("buffer")) == 2
    calls = played.log.events("dispatch", "combine", rank=0)
    return [{knob: call[knob] for knob in CHOICES[backend][0]["dispatch"]} for call in calls]


def switching(backend):
    with patched(backend) as (_, choose):
        framework, waiting = framework_for(backend), []
        for index in (0, 1, None, 2):
            choose(index)
            waiting.append(copy.copy(framework.forward()))
        for index, earlier in zip((1, 2, 0, None), waiting, strict=True):
            choose(index)
            earlier.backward()
    framework.forward()


@RELEASES
def test_a_backward_pass_keeps_the_settings_of_its_forward_pass(ranks, tmp_path, backend, release):
    calls = calls_of(ranks, tmp_path, switching, backend, release)
    few, many, other = ([result["dispatch"], result["combine"]] for result in CHOICES[backend])
    assert calls[:8] == calls[8:16] == few + many + calls[16:] + other


def own_after_a_switch(backend):
    with patched(backend, reserved=1) as (policy, choose):
        choose(None)
        framework = framework_for(backend).step()
        choose(0)
        framework.step()
        for index in (None, 1, 1):
            choose(index)
            framework.step()
        assert policy.took_effect.call_count == policy.passed_over.call_count == 1


@RELEASES
def test_no_answer_and_a_pair_without_room_leave_the_frameworks_own_settings(ranks, tmp_path, backend, release):
    calls = calls_of(ranks, tmp_path, own_after_a_switch, backend, release)
    assert [call["num_sms"] for call in calls[4:8]] == [4] * 4 and calls[0]["num_sms"] != 4
    assert calls[8:] == calls[:4] * 3


def copied_across_a_switch():
    with patched("deepep-v1") as (_, choose):
        choose(2)
        framework = glue.V1().forward()
        framework.handle = tuple(tensor.clone() for tensor in framework.handle)
        choose(0)
        framework.backward()


def test_a_copied_handle_keeps_its_settings_across_a_switch(ranks, tmp_path):
    calls = play(ranks(2), tmp_path, copied_across_a_switch).calls
    assert [(call["num_sms"], call["nvl_chunk"]) for call in calls] == [(64, 5)] * 8
