"""Findings about torch, DeepEP and the transport under it."""

import re
from collections.abc import Iterator

from epautotune.doctor.devices import Devices
from epautotune.doctor.software import CHECKS, Software
from epautotune.reports.report import listed
from epautotune.transports.checks import Finding, error, ok, warning
from epautotune.transports.registry import TRANSPORTS
from epautotune.transports.untuned import LOW_LATENCY

_BUILD = "Build DeepEP from github.com/deepseek-ai/DeepEP with this Python, torch and CUDA"
_IMPORT_REMEDIES = {
    r"No module named 'deep_ep'": f'{_BUILD}. Until then, backend = "torch" works.',
    r"No module named 'deep_ep(_cpp|\._C)'": (
        "Python found DeepEP's source without its compiled part. Leave the source folder, or install it again."
    ),
    r"stand-in for DeepEP": "Tune it with its own benchmarks. Under `epautotune run` a job keeps its own settings.",
    r"not DeepSeek's": f"Uninstall that package. {_BUILD}.",
    **{pattern: remedy for checks in CHECKS.values() for pattern, remedy in checks.import_remedies.items()},
    r"undefined symbol": "DeepEP was built against another torch or CUDA. Build it again in this environment.",
    r"libcu\w+\.so": "Use a node with the NVIDIA driver, and the CUDA version that DeepEP was built with.",
}


def check_software(software: Software, devices: Devices) -> Iterator[Finding]:
    if not software.torch:
        yield error("torch", f"cannot be imported ({software.failure})", "Install torch again in this environment.")
        return
    cuda = f"for CUDA {software.cuda}" if software.cuda else "without CUDA"
    if devices.gpus and not software.visible_gpus:
        remedy = "Install a torch built for a CUDA that this driver supports, and check CUDA_VISIBLE_DEVICES."
        yield error("torch", f"{software.torch}, {cuda}, sees none of the {len(devices.gpus)} GPUs", remedy)
    else:
        yield ok("torch", f"{software.torch}, {cuda}")
    if untuned := [*software.untuned, *[LOW_LATENCY] * software.low_latency]:
        yield ok("Not tuned", f"{listed(untuned)}: installed, and left on a job's own settings if it uses that")
    if not software.release:
        remedies = (remedy for pattern, remedy in _IMPORT_REMEDIES.items() if re.search(pattern, software.failure))
        level = error if software.visible_gpus else warning
        yield level("DeepEP", f"cannot be used ({software.failure})", next(remedies, f"{_BUILD}."))
        return
    titles = " and ".join(TRANSPORTS[name].title for name in software.transports)
    yield ok("DeepEP", f"release {software.release} with {titles}, build {software.build}, in {software.location}")
    for name, facts in software.transports.items():
        yield from CHECKS[name].findings(software, devices, **facts)
