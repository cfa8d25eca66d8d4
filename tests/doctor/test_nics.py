"""RDMA ports of whole nodes, in a folder laid out like sysfs."""

import dataclasses
import itertools
import re
from unittest import mock

import pynvml
import pytest

from epautotune.cluster.placement import rdma_gbps
from epautotune.doctor.checks import check_rdma, check_variables
from epautotune.doctor.node import GpuState, read_devices

BRIDGE_MARKS = [
    {"board": "MT_0000001121"},
    {"board": "NVD0000000079"},
    {"lanes": 2},
    {"vpd": "\x82ConnectX-7 V0 SMDL=SW_MNG"},
]


class Node:
    def __init__(self, root):
        self.root, self._numbers = root, itertools.count()
        self._write(root / "dev/infiniband", uverbs0="")
        for gpu in range(8):
            self._write(root / f"sys/bus/pci/devices/0001:0{gpu}:00.0", **{"vendor": "0x10de", "class": "0x030200"})

    def _write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n", encoding="latin-1")

    def add(self, cards, gbits, layer="InfiniBand", up=True, functions=1, virtual=False, driver="mlx5_core", **marks):
        self._write(self.root / "drivers" / driver)
        for _ in range(cards):
            numbers = [next(self._numbers) for _ in range(functions)]
            slot = self.root / f"sys/devices/0000:{numbers[0]:02x}:00.0"
            for function, number in enumerate(numbers):
                pci, device = slot.with_suffix(f".{function}"), self.root / f"sys/class/infiniband/nic_{number}"
                self._write(pci, max_link_width=marks.get("lanes", 16), vpd=marks.get("vpd", "") * (function < 2))
                self._write(device, board_id=marks.get("board", "MT_0000000838"))
                state = "4: ACTIVE" if up else "1: DOWN"
                self._write(device / "ports/1", state=state, rate=f"{gbits} Gb/sec", link_layer=layer)
                (device / "device").symlink_to(pci)
                (pci / "driver").symlink_to(self.root / "drivers" / driver)
                if virtual and function:
                    (pci / "physfn").symlink_to(slot)
        return self

    def bridge(self, marks=BRIDGE_MARKS[0]):
        return self.add(1, 100, functions=4, **marks)

    def devices(self, visible=8):
        gpus = [GpuState(index, "B200", "", False, "580", []) for index in range(visible)]
        return dataclasses.replace(read_devices(self.root), gpus=gpus)

    def findings(self, **env):
        return list(check_rdma(self.devices(), None, env))

    def assert_healthy(self, ports, gbs):
        (found,) = self.findings()
        assert found.level == "ok" and ports in found.text and self.devices().links().rdma_gbs == gbs


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)))
    return Node(tmp_path)


@pytest.mark.parametrize("marks", BRIDGE_MARKS)
def test_a_healthy_blackwell_node(node, marks):
    node.add(8, 400).bridge(marks).assert_healthy("8 x 400 Gb/s InfiniBand", 50)
    assert {port.device for port in node.devices().switch_ports} == {"nic_8", "nic_9", "nic_10", "nic_11"}


def test_management_ports_do_not_stand_in_for_nics_that_are_down(node):
    (found,) = node.add(8, 40, "Ethernet", up=False).bridge().findings()
    assert found.level == "warning"
    assert (node.devices().links().rdma_gbs, rdma_gbps(node.root)) == (None, 40)


def test_management_ports_do_not_make_roce_infiniband(node):
    devices = node.add(8, 400, "Ethernet").bridge().devices()
    assert [one.level for one in check_variables({"NCCL_IB_TC": "106"}, devices)] == ["ok"]
    (found,) = check_variables({"NCCL_IB_HCA": "=nic_0,nic_8"}, devices)
    assert found.level == "warning" and "NVSwitch" in found.text


def test_real_nics_of_100_gigabits_count(node):
    node.add(4, 100, functions=2).assert_healthy("8 x 100 Gb/s InfiniBand", 12.5)


def test_efa(node):
    node.add(32, 100, "Unknown", driver="efa").assert_healthy("32 x 100 Gb/s EFA", 50)


@pytest.mark.parametrize(
    ("cards", "visible", "gbs"),
    [
        ([(8, 400, {"functions": 2})], 8, 100),
        ([(10, 400, {})], 8, 50),  # two are for storage
        ([(8, 200, {}), (2, 400, {})], 8, 25),
        ([(4, 400, {})], 8, 25),
        ([(8, 400, {"functions": 4, "virtual": True})], 8, 50),
        ([(8, 400, {})], 2, 50),  # the other NICs belong to GPUs outside the job
    ],
)
def test_the_rate_of_one_gpu(node, cards, visible, gbs):
    for count, gbits, how in cards:
        node.add(count, gbits, **how)
    assert node.devices(visible).links().rdma_gbs == gbs


@pytest.mark.parametrize(
    ("env", "level"),
    [
        ({}, "warning"),
        ({"NCCL_IB_HCA": "nic"}, "warning"),
        ({"NCCL_IB_HCA": "^=nic_8,nic_9"}, "ok"),
        ({"NVSHMEM_HCA_LIST": "nic_0:1,nic_1:1"}, "ok"),
        ({"NVSHMEM_HCA_LIST": "nic_0:1", "NCCL_IB_HCA": "=nic_0,nic_9"}, "warning"),
    ],
)
def test_naming_the_fabric_ends_the_warning_about_storage_nics(node, env, level):
    (found,) = node.add(8, 400).add(2, 200, "Ethernet").findings(**env)
    assert found.level == level


def test_storage_nics_do_not_hide_a_lost_one(node):
    found = node.add(7, 400).add(1, 10, up=False).add(2, 200, "Ethernet").findings()
    assert found[-1].level == "warning" and re.findall(r"\d+", found[-1].text) == ["8", "7"]
