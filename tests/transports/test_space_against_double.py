"""`epautotune.space` and the test double state DeepEP's limits apart. What the space keeps, the double must run."""

import itertools

import pytest

from epautotune.config.load import load_config
from epautotune.config.schema import target_of
from epautotune.errors import InputError
from epautotune.results.fit import with_baseline
from epautotune.search.problem import build_space
from epautotune.space.target import Gpu
from epautotune.transports.deepep_v1.spec import defaults_of
from epautotune.transports.registry import transport_named
from tests.double.deep_ep import _rules as deepep

GPUS = (Gpu("NVIDIA B200", 148), Gpu("NVIDIA H20", 78))
# hidden, experts a rank, top-k, FP8: toys, real models, and both sides of each limit
SHAPES = [
    (16, 1, 1, False),
    (256, 64, 2, True),
    (256, 65, 32, False),
    (256, 129, 33, False),
    (2048, 8, 8, True),
    (2880, 4, 4, False),
    (7168, 4, 8, True),
    (7936, 2, 8, False),
    (8176, 2, 2, False),
    (8192, 2, 2, False),
]
EDGES = {
    "num_sms": [0, 2, 3, 4, 24, 26, 56, 58, 78, 80, 148, 150],
    "dispatch_nvl_chunk": [0, 1, 255, 256, 287, 288, 719, 720],
    "combine_nvl_chunk": [1, 29, 30, 33, 34, 35, 36, 66, 67, 132, 133, 234, 235],
    "dispatch_rdma_chunk": [1, 63, 64, 65],
    "combine_rdma_chunk": [1, 2, 3, 5, 6, 11, 12, 34, 35, 36, 63, 65],
}


def spaces(backend, release, ranks, nodes, shapes, table):
    for (hidden, local, top_k, fp8), gpu in zip(shapes, itertools.cycle(GPUS)):
        model = {"dim": hidden, "num_experts": local * ranks, "top_k": min(top_k, local * ranks)}
        try:
            config = load_config({"model": model, "deepep": {"fp8": fp8, **table}})
            target = with_baseline(target_of(config, transport_named(backend), release, gpu, ranks, nodes), config)
            yield target, build_space(target, config)
        except InputError:
            continue


def forward_dispatch(work):
    itemsize, scales = (1, work.hidden // 128) if work.fp8 else (2, 0)
    return deepep.Traffic("dispatch", False, work.hidden, itemsize, scales, work.top_k, work.num_experts)


def v1_refusal(target, setting, size):
    """Of the Config, the Buffer, and the op's forward and backward call."""
    work, machine = target.workload, deepep.Machine(target.release, target.gpu.num_sms)
    knobs = deepep.Knobs(*(getattr(setting, name) for name in deepep.Knobs._fields))
    allocation, cached = deepep.Allocation(work.num_ranks, *size), deepep.Traffic(setting.op, True, work.hidden)
    other = forward_dispatch(work) if setting.op == "dispatch" else cached._replace(top_k=work.top_k)
    calls = (deepep.v1_call(machine, allocation, knobs, traffic) for traffic in (cached, other))
    return deepep.first_broken(itertools.chain(deepep.v1_config(knobs), deepep.v1_buffer(machine, allocation), *calls))


def on_the_rim(settings):
    """Limits are monotone in the NVL chunk, so its two extremes stand for the values between them."""
    rims = {}
    for setting in settings:
        rims.setdefault(setting.replace(nvl_chunk=0), [setting, setting])[1] = setting
    return {setting for rim in rims.values() for setting in rim}


@pytest.mark.parametrize(
    "table",
    [{}, {"search": EDGES}, {"nvl_buffer_size": 1001, "rdma_buffer_size": 700}],
    ids=["built-in", "edges", "deep-queues"],
)
@pytest.mark.parametrize(
    ("release", "ranks"),
    [
        pytest.param(release, ranks, marks=[] if ranks in (8, 16, 128) and release[0] == "1" else pytest.mark.slow)
        for release in ("1.2.1", "1", "2.1", "hybrid")
        for ranks in sorted(defaults_of(release))
    ],
)
def test_v1_runs_every_candidate_on_the_shared_buffer_and_on_its_own(release, ranks, table):
    checked = 0
    for target, space in spaces("deepep-v1", release, ranks, max(ranks // 8, 1), SHAPES, table):
        for setting in on_the_rim(itertools.chain(*space.candidates.values())):
            for size in (space.size, target.size([setting])):
                assert v1_refusal(target, setting, size) is None, (target, setting, size)
            checked += 1
    assert checked > 20


@pytest.mark.parametrize("ranks", [8, 16, 32, 128, 160])
def test_v1_drops_nothing_that_would_run(ranks):
    ((target, space),) = spaces("deepep-v1", "1", ranks, max(ranks // 8, 1), [(2048, 8, 8, False)], {"search": EDGES})
    dropped = list(itertools.chain(*space.excluded.values()))
    assert dropped
    for setting in dropped:
        assert v1_refusal(target, setting, target.size([setting])), setting


@pytest.mark.parametrize("release", ["2.1", "2.5"])
@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (8, 1), (72, 1), (16, 2), (144, 2), (256, 32), (264, 33)])
def test_v2_runs_every_candidate(release, ranks, nodes):
    more = [(256, 120, 8, False), (256, 121, 8, False), (256, 257, 8, False), (6144, 1, 32, True), (13824, 2, 8, True)]
    shapes = [*SHAPES, *more]
    found = list(spaces("deepep-v2", release, ranks, nodes, shapes, {"search": {"num_sms": [1, 2, 3, 78, 148, 150]}}))
    assert bool(found) == (nodes <= 32 and (nodes == 1 or ranks // nodes <= 64))
    for target, space in found:
        machine, forward = deepep.Machine(release, target.gpu.num_sms), forward_dispatch(target.workload)
        backward = forward._replace(cached=True, itemsize=2, scales=0)
        for num_sms in {setting.num_sms for setting in space.candidates["dispatch"]}:
            refusals = []
            for prefer_overlap in (True, False):  # the back end may build either kind of buffer
                fabric = deepep.Fabric(ranks, ranks // nodes, prefer_overlap=prefer_overlap)
                channels = fabric.channels(num_sms, forward)
                calls = (forward, backward, backward._replace(op="combine"))
                rules = (deepep.v2_call(machine, fabric, num_sms, traffic, channels) for traffic in calls)
                refusals.append(deepep.first_broken(itertools.chain(*rules)))
            assert None in refusals, (target, num_sms)
