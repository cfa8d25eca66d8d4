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
_RAY = (
    *("msgpack==1.2.4", "protobuf==7.37.1", "click==8.5.1", "attrs==26.1.0", "rpds-py==2026.9.1"),
    *("jsonschema==4.26.0", "jsonschema-specifications==2025.9.1", "referencing==0.37.0"),
    *("requests==2.34.2", "urllib3==2.8.1", "idna==3.22", "certifi"),
)
PINS = {  # the framework first
    "torchtitan-0.2": ("torchtitan==0.2.2", *_TITAN),
    "torchtitan-0.3": ("torchtitan==0.3.0", "spmd_types==0.2.3", "torch_checkpointing==0.1.1", *_TITAN),
    "torchtitan-0.4": (
        *("torchtitan==0.4.0", "spmd_types==0.3.1", "torch_checkpointing==0.1.1"),
        *("torch_remat==0.2.2", "einops==0.8.2"),
    ),
    "megatron-0.16": ("megatron-core==0.16.1",),
    # Published for Python 3.12 and later only. drivers/fused_a2a.py makes up for that.
    "megatron-0.21": ("megatron-core==0.21.0", "--python-version=3.12", "--ignore-requires-python"),
    "nemo": ("nemo-automodel==0.7.0",),
    "ray": ("ray==2.61.0", *_RAY),
}


def folder_of(name):
    home = Path(os.environ.get("EPAUTOTUNE_TEST_FRAMEWORKS") or Path.home() / ".cache" / "epautotune-test-frameworks")
    home.mkdir(parents=True, exist_ok=True)
    return home / f"{name}-{hashlib.sha256(repr((PINS[name], sys.implementation.cache_tag)).encode()).hexdigest()[:8]}"


def install(folder, arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([*pip, "--target", folder, *arguments], check=True, timeout=280)


def environment(name):
    """The folder to put on PYTHONPATH."""
    folder = folder_of(name)
    with FileLock(folder.with_name(f"{name}.lock")):
        if not folder.exists():
            shutil.rmtree(draft := folder.with_name(f"{name}-draft"), ignore_errors=True)
            install(draft, PINS[name])
            draft.rename(folder)
    return folder
