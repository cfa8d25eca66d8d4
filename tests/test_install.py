"""A new user's two ways to install, each outside the checkout."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from epautotune import __version__
from tests.support.deep_ep_env import LOOPBACK, ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wheel_and_a_git_install_run_the_main_job(tmp_path):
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
        run(pip, "install", source)
        assert run(epautotune, "--version").split() == ["epautotune", __version__]
        run(epautotune, "init", "--examples", name)
        assert {path.name for path in (tmp_path / name / "slurm").iterdir()} == set(os.listdir(ROOT / "slurm"))
        run(epautotune, "tune", f"{name}/configs/cpu_demo.toml", "--force", "-o", f"{name}.json")
        assert json.loads((tmp_path / f"{name}.json").read_text())["source"] == "tuned"
        run(epautotune, "report", f"{name}.json", "--html", f"{name}.html")
        (package,) = tmp_path.glob("venv/lib/*/site-packages/epautotune")
        assert (package / "py.typed").exists()
        modules = [
            {path.relative_to(top) for path in top.rglob("*.py")} for top in (package, tmp_path / "clone/epautotune")
        ]
        assert modules[0] == modules[1]
        run(pip, "uninstall", "--yes", "epautotune")
