import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epautotune.space.settings import OPS
from epautotune.space.target import Gpu, why_illegal
from tests.space.kernel_asserts import broken
from tests.space.targets import LATER_RANKS, target, v1_setting


def disagreement(machine, setting):
    """Empty when the rules drop `setting` exactly if DeepEP would fail on it."""
    reason = why_illegal(machine, setting)
    size = machine.size([setting.replace(rdma_chunk=setting.rdma_chunk or 1)])
    failed = broken(machine, setting, size)
    if failed and not reason:
        return f"{setting!r} is let through, but breaks {failed}"
    # Release 1.2.1's offset rule takes dispatch's footprint for combine too, as the two share num_sms.
    if reason and not failed and not (machine.release == "1.2.1" and "32-bit" in reason and setting.op == "combine"):
        return f"{setting!r} would run, but is dropped: {reason}"
    return ""


@st.composite
def v1_cases(draw):
    ranks = draw(st.sampled_from(LATER_RANKS))
    machine = target(
        ranks,
        draw(st.sampled_from(["1.2.1", "1", "2.1"])),
        gpu=Gpu("any", draw(st.sampled_from([78, 132, 148]))),
        hidden=256 * draw(st.integers(1, 31)),
        num_experts=ranks * draw(st.integers(16, 64)),
        top_k=draw(st.integers(1, 32)),
        fp8=draw(st.booleans()),
    )
    setting = v1_setting(
        draw(st.sampled_from(OPS)),
        draw(st.integers(2, 28).map(lambda channels: 2 * channels) | st.integers(0, 160)),
        draw(st.integers(1, 40) | st.integers(0, 300)),
        draw(st.sampled_from([256, 288, 480, 560, 720, 1440, 2880])),
        draw(st.integers(0, 70)),
        draw(st.sampled_from([128, 129, 256, 1024])),
    )
    return machine, setting


@settings(max_examples=600)
@given(v1_cases())
def test_v1_rules_drop_exactly_what_deepep_fails_on(case):
    assert not disagreement(*case)


@pytest.mark.parametrize("ranks", LATER_RANKS)
@pytest.mark.parametrize("release", ["1.2.1", "1"])
def test_v1_rules_are_exact_along_each_axis(ranks, release):
    machine = target(ranks, release)
    axes = {"num_sms": range(160), "nvl_chunk": range(300), "rdma_chunk": range(70)}
    for start, axis in itertools.product(target(ranks).default(), axes):
        for value in axes[axis]:
            assert not disagreement(machine, start.replace(**{axis: value}))


@pytest.mark.parametrize(
    ("ranks", "knobs", "reason"),
    [
        (8, (21, 4, 256, 6, 128), "even"),
        (8, (150, 4, 256, 6, 128), "the GPU has 148 SMs"),
        (8, (20, 235, 256, 6, 128), "above 234"),
        (8, (20, 6, 256, 65, 129), "RDMA chunk must be 1 to 64"),
        (16, (58, 4, 288, 12, 128), "4 to 56"),
        (16, (20, 4, 288, 8, 128), "on 2 nodes combine needs an RDMA chunk of 12 or more"),
        (128, (24, 4, 512, 32, 128), "on 16 nodes combine needs an RDMA chunk below 32"),
        (24, (20, 1, 512, 8, 128), "cannot split 512 NVL slots evenly between 3 nodes"),
        (160, (46, 2, 720, 8, 128), "NVL buffer would reach 2 GiB"),
        (160, (44, 2, 720, 30, 128), "RDMA buffer would reach"),
    ],
)
def test_a_reason_gives_the_bound(ranks, knobs, reason):
    assert reason in why_illegal(target(ranks), v1_setting("combine", *knobs))


def test_toy_widths_meet_rules_of_their_own():
    crowded = target(16, hidden=256, num_experts=1024, top_k=1, fp8=True)
    assert "token counts" in why_illegal(crowded, v1_setting("dispatch", 4, 1, 2, 1, 2))
    assert "32 GiB" in why_illegal(target(8, hidden=16), v1_setting("dispatch", 128, 6, 40_000, 6, 128))


@pytest.mark.parametrize(
    ("release", "ranks", "num_sms", "num_qps", "legal"),
    [
        ("2.1", 8, 7, 0, True),
        ("2.5", 8, 7, 0, False),  # it would run as 8
        ("2.1", 16, 1, 0, False),
        ("2.1", 16, 160, 129, True),
        ("2.1", 16, 162, 0, False),
        ("2.1", 8, 162, 0, True),
        ("2.1", 8, 172, 0, False),
        ("2.1", 16, 16, 1024, True),
        ("2.1", 16, 16, 1025, False),
    ],
)
def test_v2_rules(release, ranks, num_sms, num_qps, legal):
    machine = target(ranks, release, "deepep-v2", Gpu("large", 170))
    assert (
        why_illegal(machine, machine.transport.setting("dispatch", num_sms=num_sms, num_qps=num_qps)) is None
    ) == legal
