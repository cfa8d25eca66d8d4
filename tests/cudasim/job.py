"""A pair of ranks on the simulated device that runs one command after another, each as a job of its own."""

import contextlib
import io
import logging
import os
import sys
from pathlib import Path

from tests.cudasim.environment import SimRanks, sim_env
from tests.support.ranks import free_port

CONFIG = Path(__file__).with_name("small.toml")
BACKENDS = {"v1": "deepep-v1", "2.1": "deepep-v2", "2.5": "deepep-v2", "hybrid": "hybrid-ep"}


class Job:
    def __init__(self, folder, api, env=None, **simulation):
        self.folder, self.api, self.backend = folder, api, BACKENDS[api]
        self.config, self.context_log = folder / "config.toml", folder / "contexts.jsonl"
        config = CONFIG.read_text().replace("[deepep]", f'[deepep]\nbackend = "{self.backend}"')
        self.config.write_text(config)
        env = sim_env(api, context_log=self.context_log, **simulation) | (env or {})
        self.ranks = SimRanks(2, {**env, "EPAUTOTUNE_CACHE_DIR": str(folder / "cache")}, backend="gloo")

    def call(self, function, *args):
        """Run `function(*args)` on both ranks as if torchrun had just started them: their values, and all output."""
        answers = self.ranks.run(_as_new_job, free_port(), self.folder, function, args)
        return [value for value, _ in answers], "".join(output for _, output in answers)

    def command(self, *argv, code=0):
        """Run `epautotune ARGV`, assert the job's exit code, and return its output."""
        codes, output = self.call(run_command, [str(word) for word in argv])
        assert max(codes) == code, output
        return output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ranks.stop()


def run_command(argv):
    from epautotune.cli.main import main

    return main(argv)


def _as_new_job(port, folder, function, args):
    import torch.distributed as dist

    import epautotune
    from epautotune.log import logger

    if dist.is_initialized():
        dist.destroy_process_group()
    # Each job imports DeepEP anew, and so meets its checks, with whatever NCCL has mapped by now.
    for name in [name for name in sys.modules if name.startswith("deep_ep")]:
        del sys.modules[name]
    os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    output = io.StringIO()
    logger.handlers = [logging.StreamHandler(output)]
    logger.setLevel(logging.INFO)
    with contextlib.redirect_stdout(output):
        value = function(*args)
    epautotune.shutdown()
    return value, output.getvalue()
