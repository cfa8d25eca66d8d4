"""A transport is one folder, and the rest of the package does not know which ones there are."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from epautotune.config.load import load_config
from epautotune.errors import InputError
from epautotune.transports.registry import choose_transport
from tests.support.command import epautotune
from tests.support.deep_ep_env import ROOT

PACKAGE = ROOT / "epautotune"
CONFIG = """
[model]
dim = 128
num_experts = 4
top_k = 2
[parallelism]
expert_parallel_degree = 1
[deepep]
backend = "toy"
num_tokens = 16
isolate = true
autotune_warmup = 1
autotune_repeat = 3
[deepep.search]
dispatch_lanes = [3, 4, 8]
"""
GENERATION = re.compile(r"(?i)(?<![a-z0-9])v[12](?![a-z0-9])|\b2\.x\b|(nvl|rdma)[_ ]chunk|(Elastic|EP)Buffer")


@pytest.fixture
def copy(tmp_path):
    """A copy of the package with the toy's folder in it, and no other change."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "epautotune", ignore=ignore)
    shutil.copytree(Path(__file__).with_name("toy"), tmp_path / "epautotune/transports/toy", ignore=ignore)
    return tmp_path


@pytest.mark.slow
def test_a_new_folder_plans_tunes_caches_reports_and_exports(copy):
    def run(*args):
        return epautotune(*args, env={"PYTHONPATH": str(copy), "CUDA_VISIBLE_DEVICES": ""}, cwd=copy).stdout

    (copy / "toy.toml").write_text(CONFIG)
    plan = json.loads(run("plan", "toy.toml", "--json"))
    assert [[knobs["lanes"] for knobs in each] for each in plan["candidates"].values()] == [[1, 3, 4], [1, 2, 5]]
    assert [(entry["reason"], entry["values"]["lanes"]) for entry in plan["excluded"]] == [("too wide", [8])]

    for source in ("tuned", "cache"):
        run("tune", "toy.toml")
        result = json.loads((copy / "tuned.json").read_text())
        assert (result["source"], result["backend"]) == (source, "toy")
        assert [(result[op]["lanes"], result[op]["depth"]) for op in ("dispatch", "combine")] == [(3, 7), (5, 7)]

    assert "Lanes" in run("report", "tuned.json")
    run("report", "tuned.json", "--html", "tuned.html")
    assert "Lanes" in (copy / "tuned.html").read_text()
    assert "combine_arguments = dict(num_sms=2, lanes=5, depth=7)" in run("export", "tuned.json", "--to", "python")


@pytest.mark.slow
def test_a_new_folder_reaches_the_wheel(copy):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    for name in ("configs", "slurm", "examples", "tests/double/deep_ep"):
        shutil.copytree(ROOT / name, copy / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=copy, check=True, timeout=200)
    shutil.unpack_archive(next(copy.glob("dist/*.whl")), copy / "unpacked", "zip")
    for name in ("transports/toy/spec.py", "configs/starter.toml", "slurm/tune.sbatch"):
        assert (copy / "unpacked/epautotune" / name).is_file()


def test_an_unknown_transport_is_an_error_that_lists_the_known():
    with pytest.raises(InputError, match=r'"toy" is not a known back end.*deepep-v1'):
        choose_transport("toy", on_gpu=True, num_ranks=8)
    with pytest.raises(InputError, match=r"(?s)backend.*deepep-v1"):
        load_config({"model": {"dim": 128, "num_experts": 4, "top_k": 2}, "deepep": {"backend": "toy"}})


def test_only_stored_formats_and_adapters_name_a_generation_of_deepep_or_its_chunks():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    texts = {path: (PACKAGE / path).read_text().replace("NAME=V1,V2", "") for path in files}  # values, in a usage line
    naming = [path.as_posix() for path, text in texts.items() if GENERATION.search(text)]
    adapters = ("transports/", "sweeps/", "config/", "frameworks/torchtitan.py", "cli/import_log.py")
    stored_formats = ("results/format.py", "space/settings.py")
    assert "transports/deepep_v1/spec.py" in naming
    assert [path for path in naming if not path.startswith(adapters + stored_formats)] == []
