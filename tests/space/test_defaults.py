import dataclasses

import pytest

from epautotune.space.target import why_illegal
from epautotune.transports.deepep_v1.spec import defaults_of
from tests.space.targets import LATER_RANKS, TAGGED_RANKS, config, target, v1_setting

# DeepEP's tables by rank count: NVL slots, then dispatch's and combine's NVL and RDMA chunks.
TAGGED = {
    2: (256, 24, 6, 10, 6),
    4: (256, 6, 6, 9, 6),
    8: (256, 6, 6, 4, 6),
    16: (288, 36, 20, 4, 12),
    32: (288, 32, 32, 1, 8),
    64: (288, 20, 28, 1, 20),
    128: (560, 20, 32, 1, 12),
    144: (720, 32, 12, 2, 8),
    160: (720, 28, 12, 2, 8),
}
LATER = TAGGED | {
    24: (288, 32, 8, 1, 8),
    32: (288, 32, 8, 1, 8),
    48: (288, 32, 8, 1, 8),
    64: (288, 32, 8, 1, 8),
    96: (480, 20, 12, 1, 8),
    128: (560, 20, 12, 1, 8),
}


@pytest.mark.parametrize(
    ("release", "table", "counts"),
    [("1.2.1", TAGGED, TAGGED_RANKS), ("1", LATER, LATER_RANKS), ("2.1", LATER, LATER_RANKS)],
)
def test_defaults_are_deepeps_and_legal(release, table, counts):
    assert sorted(defaults_of(release)) == list(counts)
    for ranks, (slots, *chunks) in table.items():
        machine = target(ranks, release)
        assert machine.default() == (
            v1_setting("dispatch", 20, chunks[0], slots, chunks[1], 128),
            v1_setting("combine", 20, chunks[2], slots, chunks[3], 128),
        )
        assert [why_illegal(machine, setting) for setting in machine.default()] == [None, None]


@pytest.mark.parametrize(("asked", "used"), [(None, 288), (256, 288), (288, 288), (512, 513), (720, 720)])
def test_nvl_slots_are_raised_to_the_default_and_to_an_even_split(asked, used):
    deepep = config({"nvl_buffer_size": asked}).deepep
    assert [setting.nvl_buffer for setting in target(24).default(deepep)] == [used, used]
    assert len(target(24).transport.remarks(target(24), deepep)) == (asked not in (None, used))


def test_the_installed_depth_wins_over_the_table():
    assert dataclasses.replace(target(16), facts={"nvl_buffer": 512}).default().combine.nvl_buffer == 512
