"""The real frameworks, each installed into a folder of its own that is layered over this interpreter's torch.

Dependencies are listed by hand, since resolving them would pull a CUDA torch. The folders are kept between runs, in
EPAUTOTUNE_TEST_FRAMEWORKS or else in the user's cache.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_TITAN = ("tyro==1.0.17", "docstring_parser==0.18.0", "typeguard==4.7.0", "torchdata==0.11.0", "einops==0.8.2")
PINS = {
    "torchtitan-0.2": ("torchtitan==0.2.2", *_TITAN),
    "torchtitan-0.3": ("torchtitan==0.3.0", "spmd_types==0.2.3", "torch_checkpointing==0.1.1", *_TITAN),
    "megatron": ("megatron-core==0.16.1",),
    "nemo": ("nemo-automodel==0.7.0",),
}


def environment(name):
    """The folder to put on PYTHONPATH."""
    home = Path(os.environ.get("EPAUTOTUNE_TEST_FRAMEWORKS") or Path.home() / ".cache" / "epautotune-test-frameworks")
    digest = hashlib.sha256(repr((PINS[name], sys.implementation.cache_tag)).encode()).hexdigest()[:8]
    folder, draft = home / f"{name}-{digest}", home / f"{name}-draft"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--only-binary", ":all:", "--target", draft, *PINS[name]], check=True, timeout=280)
            draft.rename(folder)
    return folder
