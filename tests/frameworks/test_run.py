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
FLAGS = ["--result", "x", "-m", "--help", "--", "-h", "--version", "a b"]
# What `run` does after applying, without the seconds that importing torch takes.
WITHOUT_APPLY = """
import sys, types
sys.modules["epautotune.frameworks.apply"] = types.SimpleNamespace(apply=lambda path: None)
from epautotune.cli.main import main
sys.exit(main())
"""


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
    assert python("-c", WITHOUT_APPLY, "run", "--result", write(tmp_path, V1), *words, cwd=tmp_path) == expected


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


TRAINER = """
import json, sys
import torch.distributed as dist
from epautotune.cluster.exit import skip_teardown
from tests.frameworks import glue

dist.init_process_group("gloo")
skip_teardown()
glue.V1().step()
if dist.get_rank() == 0:
    print(json.dumps(sys.argv[1:]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    log, result = CallLog(tmp_path), write(tmp_path, V1)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "epautotune", "run", "--result", result, "train.py", "--lr", "1"]
    code, stdout, stderr = python(*torchrun, f"--master-port={free_port()}", *command, cwd=tmp_path, env=log.env)
    assert (code, json.loads(stdout or "null")) == (0, ["--lr", "1"]), stderr
    assert stderr.count("took effect") == 1
    assert_winners(log.events("dispatch", "combine"), V1, 2)
