"""`doctor` on made-up machines: NVML's calls are replaced, and a folder plays sysfs."""

import dataclasses
import threading

import pynvml
import pytest

from epautotune.doctor.checks import check_node
from epautotune.doctor.node import Devices, read_devices, read_software
from epautotune.doctor.round_trip import RankInfo, check_placement
from epautotune.transports.checks import Software
from tests.support.command import epautotune, finish, start_python
from tests.support.deep_ep_env import ROOT, double_env
from tests.support.nvml import Nvml

V1, V2 = {"internode": True, "nvshmem": "3.4.5"}, {"nvcc": True}


def both(v1=None, v2=None):
    return {"transports": {"deepep-v1": V1 | (v1 or {}), "deepep-v2": V2 | (v2 or {})}}


HEALTHY = Software("2.10.0", "12.8", "2.30.4", 2, [10, 0], "2.1", "abc", "/lib", **both())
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
    def build(files=None, failing=None, **faults):
        for name, function in (Nvml(pynvml, **faults).functions() | (failing or {})).items():
            monkeypatch.setattr(pynvml, name, function)
        for name, text in (FILES | (files or {})).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text + "\n")
        return read_devices(tmp_path)

    return build


def raising(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


def complaints(devices, software=HEALTHY, env=None, memlock_bytes=None):
    findings = check_node(devices, software, env or {}, memlock_bytes)
    assert all(finding.remedy for finding in findings if finding.level != "ok")
    return [one for one in findings if one.level != "ok"]


def assert_one(findings, level, topic, named):
    """There is one finding, and it names a value, a device or what to set."""
    (found,) = findings
    assert (found.level, found.topic) == (level, topic)
    assert named in f"{found.text} {found.remedy}"


def test_a_healthy_node(machine):
    devices = machine()
    env = {"NCCL_IB_HCA": "mlx5", "NVSHMEM_HCA_LIST": "^mlx5_9", "NCCL_SOCKET_IFNAME": "=eth0", "NCCL_IB_DISABLE": "0"}
    assert complaints(devices, env=env) == []
    assert (devices.links().nvl_gbs, devices.links().rdma_gbs) == (100, 50)


def test_an_older_gpu_has_one_link_speed_and_no_mig(machine):
    failing = {"nvmlDeviceGetMigMode": raising(pynvml.NVML_ERROR_NOT_SUPPORTED)}
    devices = machine(speed_field="NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON", failing=failing)
    assert (complaints(devices), devices.links().nvl_gbs) == ([], 100)


def test_a_tray_with_an_imex_channel_is_healthy(machine):
    assert complaints(machine(cluster=1, files={"dev/nvidia-caps-imex-channels/channel0": ""})) == []


def test_a_driver_that_never_answers(machine, monkeypatch):
    monkeypatch.setattr("epautotune.doctor.node.NVML_TIMEOUT_S", 0.01)
    assert_one(complaints(machine(failing={"nvmlInit": threading.Event().wait})), "warning", "GPUs", "0.01")


def test_a_vendors_prerelease_counts_as_its_release(machine):
    assert complaints(machine(), dataclasses.replace(HEALTHY, torch="2.10.0a0+b558c986e8.nv25.11")) == []


def test_gpus_that_share_a_nic_share_its_rate(machine):
    assert machine(files={"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}).links().rdma_gbs == 25


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"mode": "NVML_COMPUTEMODE_EXCLUSIVE_PROCESS"}, ("warning", "Compute mode", "GPU 1")),
        ({"mig": True}, ("error", "GPUs", "GPU 1")),
        ({"p2p": "NVML_P2P_STATUS_NOT_SUPPORTED"}, ("warning", "NVLink", "0-1")),
        ({"cluster": 1}, ("warning", "NVLink", "0001.7")),
        ({"links_down": 1}, ("warning", "NVLink", "GPU 1")),
        (
            {"failing": {"nvmlInit": raising(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)}},
            ("warning", "GPUs", "mismatch"),
        ),
        ({"failing": {"nvmlInit": raising(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)}}, ("warning", "GPUs", "libnvidia-ml")),
        ({"failing": {"nvmlDeviceGetP2PStatus": raising(pynvml.NVML_ERROR_UNKNOWN)}}, ("warning", "NVLink", "topo -m")),
        ({"files": {"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}}, ("warning", "RDMA", "2 GPUs")),
        ({"files": {"sys/class/infiniband/mlx5_1/ports/1/rate": "100 Gb/sec"}}, ("warning", "RDMA", "100 Gb/s")),
        ({"files": {"dev/infiniband/uverbs0": None}}, ("warning", "RDMA", "/dev/infiniband")),
        ({"files": {"proc/driver/nvidia/params": 'RegistryDwords: ""'}}, ("warning", "IBGDA", "PeerMappingOverride")),
    ],
)
def test_a_fault_of_the_node_gives_one_finding(machine, fault, expected):
    assert_one(complaints(machine(**fault)), *expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"visible_gpus": 0}, ("error", "torch", "CUDA_VISIBLE_DEVICES")),
        ({"visible_gpus": 1}, ("warning", "GPUs", "--gpus-per-task")),
        (both({"nvshmem": "3.2.5"}), ("warning", "NVSHMEM", "3.2.5")),
        (both({"nvshmem": "3.5.19"}), ("warning", "NVSHMEM", "3.5.19")),
        (both({"internode": False}), ("warning", "NVSHMEM", "NVSHMEM")),
        ({"nccl": "2.9.9"}, ("warning", "NCCL", "2.9.9")),
        ({"nccl": "2.28.9", "transports": {"deepep-v2": V2}}, ("error", "NCCL", "2.28.9")),
        ({"torch": "2.9.1+cu128"}, ("warning", "torch", "2.9.1")),
        (both(v2={"nvcc": False}), ("warning", "nvcc", "CUDA_HOME")),
        ({"release": "", "failure": "ImportError: libnvshmem_host.so.3: not"}, ("error", "DeepEP", "LD_LIBRARY_PATH")),
        ({"release": "", "failure": "ImportError: deep_ep_cpp.so: undefined symbol"}, ("error", "DeepEP", "torch")),
        ({"release": "", "failure": "AssertionError: Invalid NCCL versions"}, ("error", "DeepEP", "same NCCL")),
    ],
)
def test_a_fault_of_the_software_gives_one_finding(machine, changes, expected):
    assert_one(complaints(machine(), dataclasses.replace(HEALTHY, **changes)), *expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CUDA_LAUNCH_BLOCKING", "1"),
        ("NVSHMEM_IBGDA_NUM_RC_PER_PE", "64"),
        ("EP_DISABLE_GIN", "1"),
        ("NVSHMEM_DISABLE_P2P", "0"),
        ("NVSHMEM_IB_TRAFFIC_CLASS", "106"),
        ("NVSHMEM_HCA_LIST", "mlx5_0:1,mlx5_7:1"),
        ("NCCL_GIN_TYPE", "5"),
        ("NCCL_SOCKET_IFNAME", "=eth"),
    ],
)
def test_a_suspicious_variable_gives_one_finding(machine, name, value):
    assert_one(complaints(machine(), env={name: value}), "warning", "Variables", f"{name}={value}")


def test_little_locked_memory(machine):
    assert_one(complaints(machine(), memlock_bytes=65536), "warning", "RDMA", "ulimit -l")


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
    infos = list(map(RankInfo, hosts, gpus, software))
    found = [finding.text for finding in check_placement(infos) if finding.level != "ok"]
    assert [expected in text for text in found] == ([True] if expected else [])


def test_a_machine_with_nothing(tmp_path):
    assert len(complaints(Devices(), Software(failure="no torch"))) == 3
    done = epautotune("doctor", env={**double_env("2.5"), "PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""})
    assert ["warning", "GPUs"] in [line.split()[:2] for line in done.stdout.splitlines()]
    assert "2.5" in done.stdout and "DeepEP V2" in done.stdout
    assert not done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os; os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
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
@pytest.mark.parametrize("as_module", [False, True])
def test_doctor_inspects_the_deep_ep_that_the_job_imports(tmp_path, as_module):
    """`python -m` imports from the working directory, here a clone that was never built. A console script does not."""
    (tmp_path / "clone" / "deep_ep").mkdir(parents=True)
    (tmp_path / "clone" / "deep_ep" / "__init__.py").write_text("import deep_ep_cpp")
    (tmp_path / "script").write_text("from epautotune.cli.main import program\nprogram()")
    start = ["-m", "epautotune"] if as_module else [tmp_path / "script"]
    done = finish(start_python(*start, "doctor", env=double_env("1"), cwd=tmp_path / "clone"), code=None)
    assert ("Leave the source folder" if as_module else "release 1 with DeepEP V1") in done.stdout


@pytest.mark.slow
def test_the_round_trip_from_the_command_line():
    done = epautotune("doctor", ROOT / "configs" / "cpu_demo.toml")
    assert done.stdout.count("Node ") == 1
    assert "correctly on 2 ranks" in done.stdout
