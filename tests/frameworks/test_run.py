import json
import os
import subprocess
import sys

import pytest

from tests.frameworks.winners import V1, assert_winners, write
from tests.support.command import epautotune
from tests.support.deep_ep_env import CallLog, double_env
from tests.support.ranks import free_port

PROBE = """
import atexit, json, pickle, sys

class Mine:
    pass

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))).__name__))
print(json.dumps([sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name]))
if "raise" in sys.argv:
    raise BrokenPipeError("the script's own")
sys.exit(7)
"""
FLAGS = ["--result", "x", "-m", "--help", "--", "-h", "--version", "a b", "--set", "x", "--config"]
UNUSED = "epautotune: warning: epautotune never took effect in this process, as it did not import DeepEP\n"


def python(*args, cwd, env=None):
    full = {**os.environ, **double_env(), **(env or {})}
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=full, capture_output=True, timeout=240)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize(
    "words",
    [
        ["job/probe.py", *FLAGS],
        ["link.py", "raise"],
        ["broken.py"],
        ["-m", "job.probe", *FLAGS],
        ["-m", "job", "raise"],
        ["job", "--", "x"],
    ],
    ids=" ".join,
)
def test_a_script_cannot_tell_run_from_python(tmp_path, words):
    (tmp_path / "job").mkdir()
    for name in ("probe.py", "__main__.py"):
        (tmp_path / "job" / name).write_text(PROBE)
    (tmp_path / "link.py").symlink_to("job/probe.py")
    (tmp_path / "broken.py").write_text("def (")
    expected = python(*words, cwd=tmp_path)
    assert expected[0] in (1, 7)
    code, stdout, stderr = python("-m", "epautotune", "run", *words, cwd=tmp_path)
    assert (code, stdout, stderr.replace(UNUSED, "")) == expected and UNUSED in stderr


@pytest.mark.parametrize(
    ("result", "words", "message"),
    [
        (V1, [], "nothing to run"),
        (V1, ["absent.py"], "absent.py: cannot be read"),
        (V1, ["-m", "absent.module"], "-m absent.module: no such module"),
        ({**V1, "backend": "torch"}, ["-m", "this"], "tuned on the torch back end"),
    ],
)
def test_mistakes_are_refused_before_the_script_starts(tmp_path, result, words, message):
    done = epautotune("run", "--result", write(tmp_path, result), *words, cwd=tmp_path, code=2)
    assert message in done.stderr and "Traceback" not in done.stderr and done.stdout == ""


def test_winners_that_never_took_effect_are_reported_at_exit(tmp_path):
    (tmp_path / "idle.py").write_text("from deep_ep.utils import EventOverlap\nraise SystemExit(3)")
    done = epautotune("run", "--result", write(tmp_path, V1), tmp_path / "idle.py", env=double_env("2.1"), code=3)
    assert done.stderr.count("never took effect") == 1


LAUNCHER = """
import multiprocessing, os, subprocess, sys

def look():
    from epautotune.frameworks.switch import _current
    switch = _current()
    print(switch and switch.config_json, "torch" in sys.modules or "deep_ep" in sys.modules, flush=True)

if __name__ == "__main__":
    from epautotune.cluster.processes import child_environment

    look()
    worker = multiprocessing.get_context("spawn").Process(target=look)
    worker.start()
    worker.join()
    code = "import launch; launch.look()"
    subprocess.run([sys.executable, "-c", code + "; import sitecustomize; print(sitecustomize.SITE)"])
    subprocess.run([sys.executable, "-c", code], env=child_environment())
    subprocess.run([sys.executable, "bin/epautotune", "tune"])
    subprocess.run([sys.executable, "-c", "import os\\nwhile os.times().user < 0.5: sum(range(10**5))"])
"""


@pytest.mark.parametrize(
    ("flags", "key"),
    [(["--result", "tuned.json"], "result"), (["--config", "job.toml", "--set", "deepep.num_sms=24"], "num_sms")],
)
def test_the_scripts_processes_inherit_the_switch_and_ours_do_not(tmp_path, flags, key):
    files = {
        "launch.py": LAUNCHER,
        "job.toml": "[deepep]\ncache = false",
        "bin/epautotune": "import runpy; runpy.run_path('launch.py')['look']()",
        "own/sitecustomize.py": "SITE = 'its own'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    result = write(tmp_path, V1)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "own"), double_env()["PYTHONPATH"]])}
    code, stdout, stderr = python("-m", "epautotune", "run", *flags, "launch.py", cwd=tmp_path, env=env)
    assert (code, stderr) == (0, "")
    config = stdout.partition(" False")[0]
    assert json.loads(config)["deepep"][key] == {"result": str(result), "num_sms": 24}[key]
    assert stdout.splitlines() == [*[f"{config} False"] * 3, "its own", "None False", "None False"]


TRAINER = """
import json, sys
import torch.distributed as dist
from epautotune.cluster.processes import skip_teardown
from tests.frameworks import glue

dist.init_process_group("gloo")
skip_teardown()
glue.V1().step()
if dist.get_rank() == 0:
    print(json.dumps(sys.argv[1:]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_under_a_torchrun_that_the_script_starts(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    log, result = CallLog(tmp_path), write(tmp_path, V1)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "epautotune", "run", "--result", result, *torchrun, f"--master-port={free_port()}"]
    code, stdout, stderr = python(*command, "train.py", "--lr", "1", cwd=tmp_path, env=log.env)
    assert (code, json.loads(stdout or "null")) == (0, ["--lr", "1"]), stderr
    assert stderr.count("took effect") == 1
    assert_winners(log.events("dispatch", "combine"), V1, 2)
