import pytest

from tests.support.command import finish, start_python

# The last thing before the interpreter's teardown: leave a gloo thread waiting for the GIL to free a tensor.
LATE_WORKER = """
import atexit, importlib.metadata, runpy, sys, time, torch, torch.distributed as dist

groups, init = [], dist.init_process_group
dist.init_process_group = lambda *args, **kwargs: (init(*args, **kwargs), groups.append(dist.group.WORLD))

@atexit.register
def provoke():
    print("exit handlers ran", end="")
    sys.setswitchinterval(1000)
    groups[0].allreduce([torch.ones(20_000_000), torch.ones(20_000_000)])
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        pass
"""
CONFIG = """
model = { dim = 256, num_experts = 16, top_k = 2, moe_inter_dim = 32 }
training = { steps = 1, local_batch_size = 1, seq_len = 16 }
"""
MODULE = "runpy.run_module('epautotune', run_name='__main__')"
SCRIPT = "sys.exit(importlib.metadata.entry_points(group='console_scripts')['epautotune'].load()())"


# A gloo thread has yet to free a tensor when each group is destroyed.
BUSY_GROUPS = """
import runpy, sys, torch, torch.distributed as dist

def busy(group=None, destroy=dist.destroy_process_group):
    sys.setswitchinterval(1000)
    (group or dist.group.WORLD).allreduce([torch.ones(10_000_000), torch.ones(10_000_000)])
    destroy(group)
    print("destroyed")

dist.destroy_process_group = busy
"""


def test_a_busy_gloo_thread_cannot_hang_a_command_that_has_done_its_work(tmp_path):
    (tmp_path / "train.toml").write_text(CONFIG)
    env = {"CUDA_VISIBLE_DEVICES": ""}
    process = start_python("-c", BUSY_GROUPS + MODULE, "tune", "train.toml", env=env, cwd=tmp_path)
    assert "destroyed" in finish(process, timeout_s=60).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "metrics", "code"), [(MODULE, "m.jsonl", 0), (SCRIPT, ".", 2)], ids=["done", "error"]
)
def test_a_busy_gloo_thread_cannot_abort_a_rank_that_is_leaving(tmp_path, entry, metrics, code):
    (tmp_path / "train.toml").write_text(CONFIG)
    arguments = "train", "train.toml", "--metrics", metrics
    process = start_python("-c", LATE_WORKER + entry, *arguments, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path)
    done = finish(process, code)
    assert done.stdout.endswith("exit handlers ran")
    assert "Traceback" not in done.stderr
