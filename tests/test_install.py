"""A new user's two ways to install, each outside the checkout."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from epautotune import __version__
from tests.compare.jobs import JOB
from tests.support import readme
from tests.support.deep_ep_env import LOOPBACK, ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wheel_and_a_git_install_follow_the_readme(tmp_path, monkeypatch):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | LOOPBACK

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone")  # the wheel is built from the sdist
    run(sys.executable, "-m", "venv", "venv")
    pip, epautotune = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/epautotune"
    run(pip, "install", "--no-compile", f"torch=={metadata.version('torch').partition('+')[0]}")
    sources = {"wheel": next((tmp_path / "dist").glob("*.whl")), "git": f"git+file://{tmp_path / 'clone'}"}
    for name, source in sources.items():
        run(pip, "install", "--no-compile", source)
        assert run(epautotune, "--version").split() == ["epautotune", __version__]
        (package,) = tmp_path.glob("venv/lib/*/site-packages/epautotune")
        (tmp_path / name).mkdir()
        with monkeypatch.context() as patch:
            patch.setenv("EPAUTOTUNE_CACHE_DIR", str(tmp_path / name / "cache"))
            examples = readme.follow(tmp_path / "venv/bin/python", tmp_path / name, package)
        job = tmp_path / "venv/bin/python", JOB, "torch", "a"
        (launch,) = json.loads(run(epautotune, "compare", "--steps", "4", "--json", "--", *job))["launches"]
        assert len(launch["steps_s"]) == 4
        assert set(os.listdir(examples / "slurm")) == set(os.listdir(ROOT / "slurm"))
        assert (package / "py.typed").exists()
        modules = [
            {path.relative_to(top) for path in top.rglob("*.py")} for top in (package, tmp_path / "clone/epautotune")
        ]
        assert {path for path in modules[0] if path.parts[0] not in ("examples", "tests")} == modules[1]
        run(pip, "uninstall", "--yes", "epautotune")
