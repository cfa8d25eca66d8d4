from types import SimpleNamespace

import pytest
import torch

from epautotune.cluster.hardware import gpu_of
from epautotune.errors import InputError
from epautotune.space.target import Gpu, check_shape, model_named
from tests.space.targets import config, target


@pytest.mark.parametrize(
    ("names", "sms_capability_linked"),
    [
        (["NVIDIA GB200", "gb200-nvl72", "GB200 NVL"], (152, 100, 72)),
        (["NVIDIA GB300"], (152, 103, 72)),
        (["NVIDIA B300 SXM6 AC"], (148, 103, 8)),
        (["HGX-B200", "b200"], (148, 100, 8)),
        (["NVIDIA H100 80GB HBM3", "nvidia_h100_80gb_hbm3", "H100SXM", "8xH200", "H800 NVLink"], (132, 90, 8)),
        (["NVIDIA GH200 480GB", "NVIDIA L20Y"], (132, 90, 8)),
        (["NVIDIA H100 PCIe", "h800-pcie"], (114, 90, 2)),
        (["NVIDIA H100 NVL"], (132, 90, 2)),
        (["NVIDIA H200 NVL"], (132, 90, 4)),
        (["NVIDIA H20", "NVIDIA H20-3e"], (78, 90, 8)),
        (["NVIDIA A800-SXM4-80GB", "a100_80gb"], (108, 80, 8)),
        (["NVIDIA A100 80GB PCIe"], (108, 80, 2)),
        (["NVIDIA RTX A1000", "NVIDIA RTX A3000", "cpu", ""], None),
    ],
)
def test_a_model_is_found_under_its_usual_names(names, sms_capability_linked):
    assert {model and model[:3] for model in map(model_named, names)} == {sms_capability_linked}


def test_a_real_device_is_judged_by_its_capability(monkeypatch):
    device = SimpleNamespace(name="NVIDIA PG506-232", multi_processor_count=124, major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)
    with pytest.raises(InputError, match="PG506-232 needs DeepEP's SM80 build"):
        check_shape(target(16, gpu=gpu_of(torch.device("cuda", 0))))


@pytest.mark.parametrize(("backend", "release"), [("deepep-v1", "1"), ("deepep-v2", "2.1"), ("hybrid-ep", "hybrid")])
def test_bridged_cards_get_a_remark_beyond_their_bridge(backend, release):
    def remarks(ranks):
        machine = target(ranks, release, backend, Gpu("NVIDIA H100 PCIe", 114))
        return machine.transport.remarks(machine, config().deepep)

    assert remarks(2) == []
    assert "NVLink between at most 2 cards" in remarks(4)[0]
