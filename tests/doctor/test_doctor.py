"""`doctor` on made-up machines: a script plays nvidia-smi, and a folder plays sysfs."""

import dataclasses

import pytest

from epautotune.doctor.check_devices import check_gpus, check_nvlink, check_rdma
from epautotune.doctor.check_software import check_software
from epautotune.doctor.check_variables import check_variables
from epautotune.doctor.devices import Devices, read_devices
from epautotune.doctor.round_trip import check_placement
from epautotune.doctor.software import Software, read_software
from tests.support.command import epautotune
from tests.support.deep_ep_env import ROOT, double_env

HEALTHY = Software("2.10.0", "12.8", "2.30.4", 2, [10, 0], "2.1", "abc", "/lib", True, True, True, "3.4.5", True)
FILES = {
    "sys/class/net/eth0/mtu": "1500",
    "dev/infiniband/uverbs0": "",
    "proc/driver/nvidia/params": 'EnableStreamMemOPs: 1\nRegistryDwords: "PeerMappingOverride=1;"',
    **{
        f"sys/class/infiniband/mlx5_{nic}/ports/1/{name}": text
        for nic in (0, 1)
        for name, text in {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}.items()
    },
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(mode="Default", mig="Disabled", link="NV2", second="50 GB/s", files=None, script=None):
        answers = {
            "--query-gpu*": f"0, NVIDIA B200, Default, Disabled, 580.65\n1, NVIDIA B200, {mode}, {mig}, 580.65",
            "topo": f"\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\x1b[0m\nGPU0\t X \t{link}\tPIX\t0-55\n"
            f"GPU1\t{link}\t X \tSYS\t0-55\nNIC0\tPIX\tSYS\t X \n\nLegend:\n  X = Self",
            "nvlink": "GPU 0: NVIDIA B200 (UUID: GPU-a)\n\t Link 0: 50 GB/s\n\t Link 1: 50 GB/s\n"
            f"GPU 1: NVIDIA B200 (UUID: GPU-b)\n\t Link 0: 50 GB/s\n\t Link 1: {second}",
        }
        cases = "".join(f"{pattern}) echo '{text}';;\n" for pattern, text in answers.items())
        smi = {"nvidia-smi": "#!/bin/sh\n" + (script or f"case $1 in\n{cases}esac\n")}
        for name, text in (FILES | smi | (files or {})).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text + "\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return read_devices(tmp_path)

    return build


def complaints(devices, software=HEALTHY, env=None, memlock_bytes=None):
    findings = [
        *check_gpus(devices, software.visible_gpus),
        *check_nvlink(devices),
        *check_rdma(devices, memlock_bytes),
        *check_software(software, devices),
        *check_variables(env or {}, devices),
    ]
    assert all(finding.remedy for finding in findings if finding.level != "ok")
    return [f"{one.level} {one.topic}: {one.text} {one.remedy}" for one in findings if one.level != "ok"]


def test_a_healthy_node(machine):
    devices = machine()
    env = {"NCCL_IB_HCA": "mlx5", "NVSHMEM_HCA_LIST": "^mlx5_9", "NCCL_SOCKET_IFNAME": "=eth0", "NCCL_IB_DISABLE": "0"}
    assert complaints(devices, env=env) == []
    assert (devices.links().nvl_gbs, devices.links().rdma_gbs) == (100, 50)


def test_gpus_that_share_a_nic_share_its_rate(machine):
    assert machine(files={"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}).links().rdma_gbs == 25


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"mode": "Exclusive_Process"}, "Exclusive_Process on GPU 1"),
        ({"mig": "Enabled"}, "error GPUs: MIG is on for GPU 1"),
        ({"link": "SYS"}, "1 of 1 GPU pairs have none, such as 0-1"),
        ({"second": "<inactive>"}, "GPU 1: fewer active links"),
        ({"script": "echo Driver/library version mismatch; exit 18"}, "fails (Driver/library version mismatch)"),
        ({"script": "printf '\\377 nonsense'"}, "torch sees 2, but nvidia-smi"),
        ({"files": {"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}}, "2 GPUs share 1 active port"),
        ({"files": {"sys/class/infiniband/mlx5_1/ports/1/rate": "100 Gb/sec"}}, "ports differ"),
        ({"files": {"dev/infiniband/uverbs0": None}}, "mount /dev/infiniband"),
        ({"files": {"proc/driver/nvidia/params": 'RegistryDwords: ""'}}, "IBGDA: the driver lacks"),
    ],
)
def test_a_fault_of_the_node_gives_one_finding(machine, fault, expected):
    (found,) = complaints(machine(**fault))
    assert expected in found


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"visible_gpus": 0}, "error torch: 2.10.0, for CUDA 12.8, sees none of the 2 GPUs"),
        ({"visible_gpus": 1}, "not --gpus-per-task"),
        ({"nvshmem": "3.2.5"}, "3.2.5 is older"),
        ({"nvshmem": "3.5.19"}, "hang across nodes"),
        ({"internode_v1": False}, "built without it"),
        ({"nccl": "2.9.9"}, "warning NCCL: 2.9.9 is too old"),
        ({"nccl": "2.28.9", "has_v1": False}, "error NCCL"),
        ({"torch": "2.9.1+cu128"}, "too old for V2"),
        ({"nvcc": False}, "CUDA_HOME"),
        ({"release": "", "failure": "ImportError: libnvshmem_host.so.3: cannot open"}, "LD_LIBRARY_PATH"),
        ({"release": "", "failure": "ImportError: deep_ep_cpp.so: undefined symbol: _ZN3c10"}, "another torch"),
        ({"release": "", "failure": "AssertionError: Invalid NCCL versions: a v.s. b"}, "the same NCCL"),
    ],
)
def test_a_fault_of_the_software_gives_one_finding(machine, changes, expected):
    (found,) = complaints(machine(), dataclasses.replace(HEALTHY, **changes))
    assert expected in found


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("CUDA_LAUNCH_BLOCKING", "1", "ruins timings"),
        ("NVSHMEM_IBGDA_NUM_RC_PER_PE", "64", "overwrites"),
        ("NVSHMEM_IB_TRAFFIC_CLASS", "106", "is for RoCE"),
        ("NVSHMEM_HCA_LIST", "mlx5_0:1,mlx5_7:1", "names mlx5_7,"),
        ("NCCL_SOCKET_IFNAME", "=eth", "Choose from eth0"),
    ],
)
def test_a_suspicious_variable_gives_one_finding(machine, name, value, expected):
    (found,) = complaints(machine(), env={name: value})
    assert name in found and expected in found


def test_little_locked_memory(machine):
    (found,) = complaints(machine(), memlock_bytes=65536)
    assert "64 KB" in found


@pytest.mark.parametrize(
    ("hosts", "gpus", "software", "expected"),
    [
        ("aabb", "0101", "xxxx", None),
        ("abab", "0011", "xxxx", "not consecutive"),
        ("aaab", "0120", "xxxx", "3 on a and 1 on b"),
        ("aabb", "0100", "xxxx", "ranks 2 and 3 share GPUs"),
        ("aabb", "0101", "xxyy", "a has x, but b has y"),
    ],
)
def test_placement(hosts, gpus, software, expected):
    seats = [
        dict(zip(("host", "gpu", "software"), seat, strict=True)) for seat in zip(hosts, gpus, software, strict=True)
    ]
    found = [finding.text for finding in check_placement(seats) if finding.level != "ok"]
    assert [expected in text for text in found] == ([True] if expected else [])


def test_a_machine_with_nothing(tmp_path):
    assert len(complaints(Devices(), Software(failure="no torch"))) == 3
    done = epautotune("doctor", env={**double_env("2.5"), "PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""})
    assert "none found" in done.stdout
    assert "release 2.5 with V2" in done.stdout
    assert not done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os; os.kill(os.getpid(), 9)", "ended the process with signal 9"),
        ("assert False, 'Duplicate NCCL runtime'", "AssertionError: Duplicate NCCL runtime"),
        ("print('not the real one')", "not DeepSeek's"),
    ],
)
def test_a_broken_deep_ep_is_explained(tmp_path, monkeypatch, source, expected):
    (tmp_path / "deep_ep.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    software = read_software()
    assert software.torch and not software.release
    assert expected in software.failure


@pytest.mark.slow
def test_the_round_trip_from_the_command_line():
    done = epautotune("doctor", ROOT / "configs" / "cpu_demo.toml")
    assert done.stdout.count("Node ") == 1
    assert "correctly on 2 ranks" in done.stdout
