"""V1 across the hosts of one NVLink domain. On the double, a Buffer without fabric memory fails there."""

import functools
import json
from unittest import mock

import pynvml
import pytest
import torch.distributed as dist

import epautotune
from epautotune.cluster.placement import nvlink_domain
from epautotune.errors import InputError
from epautotune.space.target import Placement
from epautotune.transports.registry import transport_named
from tests.double.fresh import own_double_only
from tests.frameworks import glue, scenes
from tests.frameworks.test_watch import in_trainer, settings_of, switched_on
from tests.frameworks.winners import V1
from tests.support.nvml import Nvml
from tests.tuning import planted

TRAYS = "aaaabbbb"
KEYWORDS = {"1": "use_fabric", "hybrid": "use_fabric", "2.1": "allow_mnnvl"}


def uses_fabric(hosts, domains=(), release="1", facts=None, **stated):
    placement = Placement(range(len(hosts)), hosts, domains)
    return transport_named("deepep-v1").options_on(placement, release, stated, facts or {})["use_fabric"]


def test_fabric_memory_is_used_where_the_placement_needs_it_or_the_config_asks():
    assert uses_fabric(TRAYS) and uses_fabric(TRAYS, ["x"] * 7 + [None]) and uses_fabric("aa", use_fabric=True)
    assert not uses_fabric("aaaa", "xxxx") and not uses_fabric("a" * 8 + "b" * 8, [""] * 16, "1.2.1")


@pytest.mark.parametrize(
    ("hosts", "case", "said"),
    [
        (TRAYS, {"domains": "xxxxyyyy"}, "hosts a, b.* share no NVLink domain"),
        (TRAYS, {"domains": [""] * 8, "use_fabric": True}, "share no NVLink domain"),
        (TRAYS, {"release": "1.2.1"}, "no fabric memory.* 9249c25"),
        (TRAYS, {"facts": {"fabric": 0}}, "no fabric memory.* 9249c25"),
        ("aa", {"release": "1.2.1", "use_fabric": True}, "use_fabric is set"),
        (TRAYS, {"use_fabric": False}, "use_fabric is false"),
        ("a" * 8 + "bbbbcccc", {}, "ranks 8, .* hosts b, c.* at most 8 ranks"),
    ],
)
def test_a_group_that_cannot_map_its_memory_is_refused(hosts, case, said):
    with pytest.raises(InputError, match=said):
        uses_fabric(hosts, **case)


def test_nvml_tells_a_domain_from_none_and_from_not_knowing():
    def domain(cluster=0, error=None):
        functions = Nvml(pynvml, cluster=cluster).functions()
        if error:
            functions["nvmlDeviceGetGpuFabricInfo"] = mock.Mock(side_effect=pynvml.NVMLError(error))
        with mock.patch.multiple(pynvml, **functions):
            return nvlink_domain("some-gpu")

    assert domain(1) and domain(1) != domain(2)
    assert domain() == domain(error=pynvml.NVML_ERROR_NOT_SUPPORTED) == ""
    assert domain(error=pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) is None


def on_trays(function, *args, **keywords):
    with mock.patch("socket.gethostname", return_value=f"tray{dist.get_rank()}"):
        return function(*args, **keywords)


def set_up_and_dispatch():
    on_trays(scenes.setup)
    epautotune.dispatch(*glue.routing(256)[:3])


@pytest.mark.parametrize("release", KEYWORDS)
def test_setup_finds_that_it_needs_fabric_memory(ranks, tmp_path, release):
    played = scenes.play(ranks(2), tmp_path, set_up_and_dispatch, release=release, ranks_per_host=1)
    assert [buffer["use_fabric"] for buffer in played.log.events("buffer", rank=0)] == [True]
    assert len(played.sms()) == 1


def steps(**options):
    glue.V1(**options).step().step()


@pytest.mark.slow
@own_double_only
def test_the_switch_learns_it_from_the_buffer_and_gives_it_a_cache_entry_of_its_own(ranks, tmp_path):
    for fabric in (True, False):
        log = planted.slow_elsewhere(tmp_path)
        ranks(2).run(switched_on, functools.partial(steps, allow_mnnvl=fabric), tmp_path / "cache", log.env, "2.1")
        buffers = log.events("buffer", rank=0)
        assert len({buffer["pid"] for buffer in buffers}) > 1 and {b["use_fabric"] for b in buffers} == {fabric}
        assert settings_of(in_trainer(log, "dispatch", "combine")) == [(32, 16), (32, 8)] * 4
    keys = [json.loads(path.read_text())["key"] for path in tmp_path.glob("cache/entries/*")]
    assert sorted(str(key.get("use_fabric")) for key in keys) == ["None", "True"]


def apply_to_fabric():
    scenes.apply({**V1, "options": {"use_fabric": False}})
    steps(use_fabric=True)


def test_given_winners_go_with_either_memory(ranks, tmp_path):
    assert scenes.play(ranks(2), tmp_path, apply_to_fabric).said("took effect on 2 ranks") == 1
