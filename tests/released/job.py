"""The job that wrote `files/`: its configs, and the installation that its cache keys name."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

from tests.double.fresh import fresh_deep_ep
from tests.support.deep_ep_env import DOUBLE

FILES = Path(__file__).parent / "files"
RELEASES = {"deepep-v1": "1", "deepep-v2": "2.1", "torch": "1"}
_AXES = {
    "deepep-v1": {"num_sms": [16, 32], "dispatch_nvl_chunk": [4, 8, 16], "combine_nvl_chunk": [2, 8]},
    "deepep-v2": {"num_sms": [8, 16], "num_qps": [1, 2]},
    "torch": {},
}
# The build's fingerprint covers these bytes, so they never change. The code is that of today's double.
_PACKAGE = {
    "__init__.py": 'import os\n__path__ = [os.environ["DOUBLE_PACKAGE"]]\n'
    'with open(__path__[0] + "/__init__.py") as _file:\n    exec(_file.read())\n',
    "kernel.cuh": "// V2 ships headers, which count too\n",
}


def config(backend, search=None, **deepep):
    search = {"strategy": "grid", "max_sms": 32, **_AXES[backend], **(search or {})}
    timing = {"autotune": True, "autotune_warmup": 1, "autotune_repeat": 3}
    return {
        "model": {"dim": 256, "num_experts": 8, "top_k": 2},
        "deepep": {"backend": backend, "num_tokens": 24, **timing, **deepep, "search": search},
    }


@contextlib.contextmanager
def installation(backend, env):
    """Report one DeepEP build, torch version and host name, whatever is installed."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "deep_ep").mkdir()
        for name, text in _PACKAGE.items():
            Path(folder, "deep_ep", name).write_text(text)
        env = {**env, "DOUBLE_PACKAGE": os.path.join(DOUBLE, "deep_ep"), "SLURMD_NODENAME": "node0"}
        with (
            fresh_deep_ep(RELEASES[backend], env, folder),
            mock.patch.object(torch, "__version__", type(torch.__version__)("2.9.1+cpu")),
            mock.patch.object(torch.version, "cuda", None),
        ):
            yield


def start(config, env):
    """Run `setup` on this rank. Returns the result's JSON and the rank's pid."""
    import epautotune

    with installation(config["deepep"]["backend"], env):
        try:
            return epautotune.setup(config).to_json(), os.getpid()
        finally:
            epautotune.shutdown()


def step_config(**deepep):
    """The config of `18f8d8a/`, whose finalists take turns in steps."""
    search = {"objective": "step", "num_sms": [32], "dispatch_nvl_chunk": [4, 8, 16], "combine_nvl_chunk": [8]}
    return config("deepep-v1", search, **deepep)


def train(config, env, steps):
    """Take steps with the default layer after `setup`. Returns what `start` does."""
    import torch

    import epautotune

    with installation(config["deepep"]["backend"], env):
        try:
            result, layer = epautotune.setup(config), epautotune.MoE()
            optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
            for _ in range(steps):
                layer(torch.randn(24, 256, requires_grad=True)).sum().backward()
                optimizer.step()
            return result.to_json(), os.getpid()
        finally:
            epautotune.shutdown()
