"""`doctor`'s findings, and what a transport's folder adds to them in a `checks.py` of its own, as `CHECKS`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from packaging.version import Version

from epautotune.transports.installed import Installed


@dataclass(frozen=True)
class Software:
    """What `doctor` has found installed."""

    torch: str = ""
    cuda: str = ""
    nccl: str = ""
    visible_gpus: int = 0
    capability: list[int] = field(default_factory=list)
    release: str = ""  # of DeepEP; empty when it cannot be used
    build: str = ""
    location: str = ""
    transports: dict[str, dict[str, Any]] = field(default_factory=dict)  # those it has, with what their checks read
    untuned: list[str] = field(default_factory=list)  # other libraries' transports
    low_latency: bool = False  # DeepEP has that mode
    failure: str = ""  # why torch, or else deep_ep, cannot be used


class Devices(Protocol):
    """What it has found in the machine."""

    active_ports: list[Any]
    peer_mapping: bool
    gdrcopy: bool


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    topic: str
    text: str
    remedy: str = ""


ok, warning, error = (functools.partial(Finding, level) for level in ("ok", "warning", "error"))
UNSET = "Unset it, unless you need exactly that."


class Checks(NamedTuple):
    inspect: Callable[[Installed], dict[str, Any] | None]  # in a child process. None if this DeepEP lacks the transport
    findings: Callable[..., Iterator[Finding]]  # from the software and devices, with `inspect`'s facts as keywords
    variables: Callable[[Devices], dict[str, tuple[str, str]]]  # what each does if it is set here, and the remedy
    import_remedies: dict[str, str]  # by a pattern of the error
    nic_variables: tuple[str, ...] = ()
    interface_variables: tuple[str, ...] = ()
    roce_variables: tuple[str, ...] = ()
    nic_list: str = ""  # the one of `nic_variables` that limits it to some NICs
    without_rdma: str = ""  # what to do on a node that has none


def older(version: str, least: str) -> bool:
    """Compare release numbers alone, so that a vendor's 2.10.0a0 counts as 2.10. An unknown version is not older."""
    return bool(version) and Version(version).release < Version(least).release


def library_version(library: str, distribution: str) -> str:
    """Read a version off the name of the loaded file, or else off the wheel."""
    with contextlib.suppress(OSError):
        if loaded := re.search(rf"{library}\.so\.(\d+\.\d+\.\d+)", Path("/proc/self/maps").read_text(errors="replace")):
            return loaded[1]
    for cuda in ("cu13", "cu12"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(f"{distribution}-{cuda}")
    return ""
