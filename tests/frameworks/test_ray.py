"""A Ray cluster that is up already, whose workers get the switch through the setup hook alone."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.frameworks.environments import environment
from tests.support.command import finish
from tests.support.deep_ep_env import CallLog, double_env

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]
DRIVER = """
import datetime, fcntl, json, socket, struct, sys
import ray

fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # brings this network's one interface up
# Even with no dashboard and no statistics, that server asks which cloud it is in.
ray._private.node.Node.start_api_server = lambda *args, **kwargs: None

@ray.remote(num_cpus=1)
class Trainer:
    def train(self, rank):
        import torch.distributed as dist
        from tests.frameworks import glue

        timeout = datetime.timedelta(seconds=50)  # which cuts the default search short
        dist.init_process_group("gloo", "tcp://127.0.0.1:29500", timeout, 2, rank)
        glue.V1().step().step()
        return sys.modules["epautotune"].metrics()

ray.init(
    address="local", num_cpus=2, num_gpus=0, object_store_memory=80 * 2**20, include_dashboard=False,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], runtime_env={"worker_process_setup_hook": "epautotune.enable"},
)
try:
    trainers = [Trainer.remote() for _ in range(2)]
    found = ray.get([one.train.remote(rank) for rank, one in enumerate(trainers)], timeout=600)
    print("FOUND", json.dumps(found))
finally:
    ray.shutdown()
"""
# The first keeps Ray on loopback, as on a laptop.
ALONE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_the_setup_hook_tunes_in_rays_actors(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], timeout=60).returncode:
        pytest.skip("needs a network of its own, as Ray listens on every interface")
    (tmp_path / "driver.py").write_text(DRIVER)
    env = os.environ | double_env() | ALONE | (log := CallLog(tmp_path)).env
    env["PYTHONPATH"] = os.pathsep.join([str(environment("ray")), env["PYTHONPATH"]])
    with tempfile.TemporaryDirectory() as folder:  # short enough for the path of a socket
        words = [*UNSHARE, sys.executable, "driver.py", folder]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        output = finish(subprocess.Popen(words, env=env, cwd=tmp_path, **pipes), timeout_s=700).stdout
    found = json.loads(output.partition("FOUND ")[2].splitlines()[0])
    assert [one["epautotune/backend"] for one in found] == ["deepep-v1"] * 2, output
    assert len({event["pid"] for event in log.events("buffer")}) > 2 and not log.events("violation")
