"""The patch beside other people's wrappers of DeepEP, and under torch.compile."""

import functools
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch.distributed as dist

import epautotune
from epautotune.results.format import Result
from epautotune.space.settings import BufferSize
from epautotune.space.target import Gpu, Target, Workload
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.protocol import open_backend
from tests.frameworks import glue
from tests.frameworks.scenes import apply, play
from tests.frameworks.winners import HYBRID, V1, V2, assert_winners

FRAMEWORKS = {"deepep-v1": glue.V1, "deepep-v2": glue.V2, "hybrid-ep": glue.Hybrid}
TRANSPORTS = pytest.mark.parametrize(("result", "release"), [(V1, "1"), (V2, "2.5"), (HYBRID, "hybrid")])
NAMES = ("__init__", "dispatch", "combine", "dispatch_with_permute", "combine_with_unpermute")


def buffer_class(result):
    return Result.model_validate(result).transport.patch.buffer_class(find_deep_ep())


def wrap(owner, seen, named=False):
    """Wrap the constructor and the calls as a profiler does, and note each call's name and positional arguments."""

    def wrapper(name, method):
        def call(*args, **kwargs):
            seen.append((name, len(args)))
            return method(*args, **kwargs)

        return functools.wraps(method)(call) if named else call

    for name in NAMES:
        if hasattr(owner, name):
            setattr(owner, name, wrapper(name, getattr(owner, name)))


def wrapped(result, first, named):
    kind, seen = buffer_class(result), []
    if first:
        wrap(kind, seen, named)
    with apply(result):
        if not first:
            wrap(kind, seen, named)
        FRAMEWORKS[result["backend"]]().step()
    patched, seen[:] = list(seen), []
    FRAMEWORKS[result["backend"]]().step()
    assert patched == seen and len(seen) == 5


@TRANSPORTS
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_another_wrapper_sees_the_same_calls_during_and_after_the_patch(ranks, tmp_path, result, release, first, named):
    played = play(ranks(2), tmp_path, wrapped, result, first, named, release=release)
    calls = played.log.events("dispatch", "combine", rank=0)
    assert_winners(calls[:4], result, 1)
    assert 32 not in played.sms()[4:]


def own_calls(result, borrowed):
    kind, seen = buffer_class(result), []
    wrap(kind, seen)
    apply(result)
    wrap(kind, seen)
    target = Target(
        Result.model_validate(result).transport, find_deep_ep().release, Gpu("", 132), Workload(256, 8, 2, 8, 2)
    )
    pair, device = target.default().at(6), torch.device("cpu")
    if borrowed:
        buffer = FRAMEWORKS[result["backend"]]().step().buffer
        wrap(buffer, seen)
        seen.clear()
        roomy = Target(**vars(target) | {"room": BufferSize(2**40, 2**40, 1024)})
        backend = target.transport.backend.borrow(roomy, buffer, device)
    else:
        backend = open_backend(target, dist.group.WORLD, device, target.size(pair))
    backend.expect(pair.combine)
    received = backend.dispatch(*glue.routing(256)[:3], pair.dispatch).wait()
    backend.combine(received.x, received.route, pair.combine).wait()
    if not borrowed:
        backend.close()
    assert seen == []


@TRANSPORTS
@pytest.mark.parametrize("borrowed", [False, True])
def test_our_own_calls_pass_by_every_wrapper_and_the_patch(ranks, tmp_path, result, release, borrowed):
    assert play(ranks(2), tmp_path, own_calls, result, borrowed, release=release).sms()[-2:] == [6, 6]


def compiled(result):
    apply(result)
    step, traced = FRAMEWORKS[result["backend"]]().step, []
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    run = translator.run

    def noted(self):
        traced.append(self.f_code.co_filename)
        return run(self)

    with mock.patch.object(translator, "run", noted):
        torch.compile(step, backend="eager")()
    torch._dynamo.reset()
    assert glue.__file__ in traced
    assert [file for file in traced if file.startswith(epautotune.__path__[0])] == []


@pytest.mark.slow
def test_torch_compile_does_not_trace_the_patch(ranks, tmp_path):
    assert_winners(play(ranks(2), tmp_path, compiled, V1).calls, V1, 2)
