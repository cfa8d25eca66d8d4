"""Kernels that are compiled at their first use."""

import hashlib
import os
import time
from pathlib import Path

from ._machine import RELEASE, option


class Kernels:
    """The kernels that are loaded. With `shared_through`, that variable may name a folder for all processes."""

    def __init__(self, loaded=(), shared_through=""):
        self.loaded, self._variable = set(loaded), shared_through

    def load(self, call, kernel, *key):
        name = f"{kernel}.{hashlib.sha256(repr((RELEASE, key)).encode()).hexdigest()[:16]}"
        if name in self.loaded:
            return
        folder = os.environ.get(self._variable)
        on_disk = Path(folder, "cache", name) if folder else None
        if not (on_disk and on_disk.exists()):
            seconds = float(option("COMPILE_S", 0))
            call.log("compile", op=call.op, kernel=kernel, seconds=seconds)
            if seconds:
                time.sleep(seconds)
            if on_disk:
                on_disk.mkdir(parents=True, exist_ok=True)
        self.loaded.add(name)
