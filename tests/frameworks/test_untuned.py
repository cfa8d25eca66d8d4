"""Transports and builds that are not tuned, played by packages with their names and entry points."""

import importlib
import sys

import pytest

import epautotune
from epautotune.doctor.checks import check_software
from epautotune.doctor.node import Devices
from epautotune.transports.checks import Software
from epautotune.transports.installed import installed_untuned
from tests.double.fresh import fresh_deep_ep
from tests.frameworks.winners import V1, write
from tests.support import command

FILES = {
    "nccl/ep/__init__.py": "class Group:\n    @classmethod\n    def create(cls, comm): return cls.__name__, comm",
    "transformer_engine/__init__.py": "",
    "transformer_engine/pytorch/__init__.py": "",
    "transformer_engine/pytorch/ep.py": "def ep_bootstrap(group): return 'Group', group",
    "uccl/ep.py": "class Config: ...",
    "deep_ep/__init__.py": "from uccl.ep import Config\nclass Buffer:\n    def __init__(self, group): self.to = group",
}
USES = {
    "NCCL EP": ("nccl.ep", lambda module: module.Group.create(7)),
    "Transformer Engine's NCCL EP": ("transformer_engine.pytorch.ep", lambda module: module.ep_bootstrap(group=7)),
    "UCCL-EP's stand-in for DeepEP": ("deep_ep", lambda module: ("Group", module.Buffer(7).to)),
}
SHAPE = {"model": {"dim": 256, "num_experts": 2, "top_k": 1}, "deepep": {"backend": "deepep"}}


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with fresh_deep_ep(folder=tmp_path):
        yield tmp_path
        epautotune.shutdown()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("nccl", "transformer_engine", "uccl")]:
        del sys.modules[name]


@pytest.mark.parametrize("title", USES)
@pytest.mark.parametrize("case", ["imported later", "imported before", "with a result"])
def test_it_is_named_once_when_built_and_not_when_imported(site, caplog, title, case):
    name, build = USES[title]
    if case == "imported before":
        importlib.import_module(name)
    epautotune.enable({"deepep": {"result": str(write(site, V1))}} if case == "with a result" else None)
    module = importlib.import_module(name)
    assert not caplog.messages
    assert [build(module), build(module)] == [("Group", 7)] * 2
    epautotune.shutdown()
    build(module)
    (said,) = caplog.messages
    assert f"uses {title}, which epautotune does not tune" in said


def test_under_run_that_is_the_only_warning(site):
    (site / "job.py").write_text("import deep_ep\ndeep_ep.Buffer(None)\nprint('trained')")
    done = command.epautotune("run", site / "job.py")
    assert (done.stdout, done.stderr.count("warning"), done.stderr.count("UCCL-EP")) == ("trained\n", 1, 1)


def test_uccl_never_gets_the_rules_of_v1(site):
    for start in (lambda: epautotune.setup(SHAPE), lambda: epautotune.apply(write(site, V1))):
        with pytest.raises(epautotune.RunError, match="UCCL-EP's stand-in") as refusal:
            start()
    (finding,) = list(check_software(Software("2.10.0", visible_gpus=8, failure=str(refusal.value)), Devices()))[1:]
    assert finding.level == "error" and "its own benchmarks" in finding.remedy


def test_doctor_names_what_is_installed_without_importing_it(site):
    (site / "transformer_engine/pytorch/ep.py").rename(site / "transformer_engine/pytorch/epilogue.py")
    assert installed_untuned() == ["NCCL EP"] and "nccl" not in sys.modules
    findings = check_software(Software("2.10.0", release="1", untuned=["NCCL EP"], low_latency=True), Devices())
    assert any("NCCL EP and DeepEP's low-latency mode" in finding.text for finding in findings)
