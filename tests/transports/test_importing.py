"""Importing DeepEP beside NCCL's plugins, and under SGLang's second name."""

import os
import sys

import pytest

from epautotune.errors import RunError
from epautotune.transports import installed
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.registry import choose_transport
from tests.double.fresh import fresh_deep_ep

# Like DeepEP 2.x, it takes every mapped file for an NCCL.
FUSSY = """
import os
from pathlib import Path
def find_nccl_root(): return {root!r}
def check_nccl_so():
    if not int(os.environ.get("EP_SUPPRESS_NCCL_CHECK", 0)):
        assert len(set(Path({maps!r}).read_text().splitlines())) == 1, "Duplicate NCCL runtime"
check_nccl_so()
class ElasticBuffer: ...
"""


@pytest.fixture
def having_mapped(tmp_path, monkeypatch):
    def prepare(*names):
        for name in {"lib/libnccl.so.2", *names}:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("old" if name.startswith("old") else "new")
        maps = tmp_path / "maps"
        maps.write_text("".join(f"7f00-7f01 r-xp 00000000 08:01 42      {tmp_path / name}\n" for name in names))
        monkeypatch.setattr(installed, "_MAPS", maps)
        (tmp_path / "deep_ep.py").write_text(FUSSY.format(root=str(tmp_path), maps=str(maps)))
        return fresh_deep_ep(folder=tmp_path)

    return prepare


@pytest.mark.parametrize("runtime", ["lib/libnccl.so.2", "a copy/libnccl.so.2.30.4"])
@pytest.mark.parametrize("plugin", ["aws/libnccl-net.so", "aws/libnccl-ofi-tuner.so", "libnccl-ofi/libfabric.so.1"])
def test_a_plugin_is_no_second_nccl(having_mapped, runtime, plugin):
    with having_mapped(runtime, plugin):
        assert find_deep_ep().release == "2.1"
        assert "EP_SUPPRESS_NCCL_CHECK" not in os.environ


@pytest.mark.parametrize(
    ("mapped", "said"),
    [
        (["lib/libnccl.so.2", "old/libnccl.so.2"], "Duplicate NCCL runtime"),
        (["lib/libnccl.so.2", "old/libnccl.so.2", "aws/libnccl-net.so"], "Duplicate NCCL runtime"),
        (["old/libnccl.so.2", "aws/libnccl-net.so"], "Invalid NCCL versions"),
    ],
)
def test_another_nccl_is_reported_every_time(having_mapped, mapped, said):
    with having_mapped(*mapped):
        for _ in range(2):
            with pytest.raises(RunError, match=said):
                find_deep_ep()


def test_the_users_own_suppression_holds(having_mapped, monkeypatch):
    monkeypatch.setenv("EP_SUPPRESS_NCCL_CHECK", "1")
    with having_mapped("old/libnccl.so.2", "aws/libnccl-net.so"):
        assert find_deep_ep().release == "2.1"
        assert os.environ["EP_SUPPRESS_NCCL_CHECK"] == "1"


@pytest.fixture
def with_v25(tmp_path, monkeypatch):
    (tmp_path / "deep_ep_v25.py").write_text("class EPBuffer: ...")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("deep_ep_v25", None)


def test_sglangs_second_package_is_found_alone(with_v25, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    transport, release = choose_transport("auto", True, 8)
    assert (transport.name, release) == ("deepep-v2", "2.5")


@pytest.mark.parametrize(
    ("asked", "named", "release"), [("auto", "", "2.1"), ("deepep-v2", "", "2.5"), ("deepep-v2", "deep_ep", "2.1")]
)
def test_beside_deep_ep_it_serves_v2_unless_the_other_is_named(with_v25, monkeypatch, asked, named, release):
    monkeypatch.setenv("EPAUTOTUNE_DEEP_EP", named)
    with fresh_deep_ep("2.1"):
        assert choose_transport(asked, True, 8)[1] == release
