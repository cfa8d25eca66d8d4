import shutil
import sys
import types
from pathlib import Path

import pytest

from epautotune.errors import InputError, RunError
from epautotune.transports.deepep_v1.spec import defaults_of
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.registry import PLAIN, RELEASES, choose_transport
from tests.double.fresh import fresh_deep_ep
from tests.space.targets import target
from tests.support.deep_ep_env import DOUBLE

V1_RELEASES = ("1.2.1", "1", "2.1", "hybrid")


def package(folder, source):
    (folder / "deep_ep").mkdir()
    (folder / "deep_ep" / "__init__.py").write_text(source)
    return fresh_deep_ep(folder=folder)


@pytest.mark.parametrize(
    ("release", "has_v1", "v2_class"),
    [("1.2.1", True, None), ("1", True, None), ("2.1", True, "ElasticBuffer"), ("2.5", False, "EPBuffer")],
)
def test_a_release_is_known_by_its_classes_whatever_version_it_claims(release, has_v1, v2_class):
    with fresh_deep_ep(release):
        installed = find_deep_ep()
        installed.module.__version__ = "9.9.9+fork"
        assert (installed.release, installed.has_v1) == (release, has_v1)
        assert installed.v2_class is getattr(installed.module, v2_class or "", None)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import deep_ep_cpp", "ModuleNotFoundError: No module named 'deep_ep_cpp'"),
        ("raise ImportError('libnvshmem_host.so.3: cannot open shared object file')", "libnvshmem_host.so.3"),
        ("assert False, 'Invalid NCCL versions'", "AssertionError: Invalid NCCL versions"),
        ("raise OSError('undefined symbol')", "OSError: undefined symbol"),
        ("VERSION = 1", "not DeepSeek's DeepEP"),
        ("class Buffer: ...", "not DeepSeek's DeepEP"),
    ],
)
def test_on_gpus_auto_says_why_deep_ep_is_unusable_and_never_falls_back(tmp_path, source, said):
    with package(tmp_path, source), pytest.raises(RunError) as error:
        choose_transport("auto", on_gpu=True, num_ranks=8)
    assert said in str(error.value)
    assert 'backend = "torch"' in str(error.value)


@pytest.mark.parametrize(("asked", "on_gpu", "num_ranks"), [("auto", False, 8), ("auto", True, 1), ("torch", True, 8)])
def test_the_torch_back_end_is_chosen_without_importing_deep_ep(tmp_path, asked, on_gpu, num_ranks):
    with package(tmp_path, "raise SystemExit('imported')"):
        assert choose_transport(asked, on_gpu, num_ranks) == (PLAIN, "")


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("asked", ["auto", "deepep"])
def test_deepep_means_v1_where_the_release_has_it(release, asked):
    with fresh_deep_ep(release):
        transport, found = choose_transport(asked, on_gpu=True, num_ranks=8)
        assert (transport.name, found) == ("deepep-v1" if release in V1_RELEASES else "deepep-v2", release)


@pytest.mark.parametrize("asked", ["deepep-v1", "deepep-v2"])
def test_a_release_with_both_generations_gives_the_one_asked_for(asked):
    with fresh_deep_ep("2.1"):
        assert choose_transport(asked, on_gpu=True, num_ranks=8)[0].name == asked


@pytest.mark.parametrize(("release", "asked", "other"), [("1", "v2", "v1"), ("1.2.1", "v2", "v1"), ("2.5", "v1", "v2")])
def test_a_missing_generation_is_refused_naming_the_other(release, asked, other):
    with fresh_deep_ep(release), pytest.raises(InputError, match=f'backend = "deepep-{other}"'):
        choose_transport(f"deepep-{asked}", on_gpu=True, num_ranks=8)


def test_the_build_follows_the_code_and_the_binary_but_not_the_folder(tmp_path, monkeypatch):
    def build(folder):
        with fresh_deep_ep(folder=folder):
            return find_deep_ep().build

    shutil.copytree(Path(DOUBLE, "deep_ep"), tmp_path / "deep_ep")
    builds = [build(tmp_path)]
    assert builds == [build(DOUBLE)]
    (tmp_path / "deep_ep" / "dispatch.cuh").write_text("// a kernel")
    builds.append(build(tmp_path))
    extension = type(sys)("deep_ep_cpp")
    extension.__file__ = str(tmp_path / "deep_ep_cpp.so")
    monkeypatch.setitem(sys.modules, "deep_ep_cpp", extension)
    for content in (b"one", b"two"):
        Path(extension.__file__).write_bytes(content)
        builds.append(build(tmp_path))
    assert len(set(builds)) == 4


def test_the_build_of_the_hybrid_branch_follows_its_second_extension(tmp_path, monkeypatch):
    binary, builds = tmp_path / "hybrid_ep_cpp.so", set()
    with fresh_deep_ep("hybrid"):
        installed = find_deep_ep()
        monkeypatch.setitem(sys.modules, "hybrid_ep_cpp", types.SimpleNamespace(__file__=str(binary)))
        for content in (b"one", b"two"):
            binary.write_bytes(content)
            builds.add(installed.build)
    assert len(builds) == 2


@pytest.mark.parametrize("release", V1_RELEASES)
@pytest.mark.parametrize("class_sms", [20, 2, 64])
def test_the_queue_depth_read_from_deep_ep_is_the_one_in_our_table(release, class_sms):
    with fresh_deep_ep(release):
        installed = find_deep_ep()
        installed.module.Buffer.set_num_sms(class_sms)
        for ranks in defaults_of(release):
            machine = target(ranks, release)
            assert machine.transport.facts(machine, installed, 0) == {
                "fabric": release != "1.2.1",
                "nvl_buffer": machine.default().dispatch.nvl_buffer,
            }


def test_a_rank_count_without_a_default_is_refused():
    machine = target(48, "1.2.1")
    with fresh_deep_ep("1.2.1"), pytest.raises(InputError, match="48 ranks"):
        machine.transport.facts(machine, find_deep_ep(), 0)
