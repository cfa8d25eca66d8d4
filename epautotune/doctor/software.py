"""torch, DeepEP and their libraries, looked at in a child process, since a broken build can crash on import."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from epautotune.cluster.processes import describe_exit, python_running
from epautotune.transports.checks import Software, library_version
from epautotune.transports.installed import find_deep_ep, installed_untuned
from epautotune.transports.registry import TRANSPORTS

IMPORT_TIMEOUT_S = 180
CHECKS = {name: transport.checks for name, transport in TRANSPORTS.items() if transport.checks}
_MARK = "epautotune-facts "


def read_software(backend: str = "") -> Software:
    """Inspect the DeepEP that a job with this [deepep] backend imports."""
    command = [*python_running(__name__), backend]
    try:
        done = subprocess.run(command, capture_output=True, timeout=IMPORT_TIMEOUT_S)
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"the import did not end in {IMPORT_TIMEOUT_S} s"
    else:
        output, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        failure = f"the importing process {describe_exit(done.returncode)}{f': {last_words}' if last_words else ''}"
    facts: dict[str, Any] = {"failure": failure}
    for line in re.findall(f"^{_MARK}(.*)", output.decode(errors="replace"), re.MULTILINE):
        facts |= json.loads(line)
    return Software(**facts)


def _tell(**facts: Any) -> None:
    """Print facts as they are learnt, so that a crash loses only the later ones."""
    print(f"\n{_MARK}{json.dumps(facts)}", flush=True)


def _inspect(backend: str) -> None:
    import torch

    _tell(torch=torch.__version__, cuda=torch.version.cuda or "")
    if torch.cuda.is_available():
        _tell(visible_gpus=torch.cuda.device_count())
        _tell(nccl=".".join(map(str, torch.cuda.nccl.version()[:3])))
        _tell(capability=list(torch.cuda.get_device_capability(0)))
    _tell(untuned=installed_untuned())
    # torch reports the NCCL that it was compiled against, and DeepEP often runs on a newer one.
    if nccl := library_version("libnccl", "nvidia-nccl"):
        _tell(nccl=nccl)
    installed = find_deep_ep(backend)
    facts = {name: checks.inspect(installed) for name, checks in CHECKS.items()}
    _tell(release=installed.release, build=installed.build, location=str(Path(installed.module.__file__ or "").parent))
    _tell(low_latency=installed.has_low_latency)
    _tell(transports={name: own for name, own in facts.items() if own is not None})


if __name__ == "__main__":
    try:
        _inspect(sys.argv[1])
        _tell(failure="")
    except Exception as error:
        cause = error.__cause__ or error
        _tell(failure=f"{type(cause).__name__}: {cause}")
