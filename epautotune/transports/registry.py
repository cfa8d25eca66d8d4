"""The transports by name. Every folder beside this file is one, and its `spec.py` has it as `TRANSPORT`."""

import importlib
import os
import pkgutil

from epautotune.errors import InputError
from epautotune.space.target import Transport
from epautotune.transports.installed import find_deep_ep

_FOLDERS = [module.name for module in pkgutil.iter_modules([os.path.dirname(__file__)]) if module.ispkg]
_ALL: list[Transport] = [importlib.import_module(f"{__package__}.{name}.spec").TRANSPORT for name in _FOLDERS]
TRANSPORTS = {transport.name: transport for transport in sorted(_ALL, key=lambda transport: transport.name)}
PLAIN = TRANSPORTS["torch"]
BACKENDS = ("auto", "deepep", *TRANSPORTS)  # the values of [deepep] backend
RELEASES = tuple(sorted({release for transport in _ALL for release in transport.releases}))
RELEASE_NAMES = {"1": "the last V1", "1.2.1": "v1.2.1", "hybrid": "the hybrid-ep branch"}


def transport_named(name: str) -> Transport:
    if name not in TRANSPORTS:
        raise InputError(f'"{name[:60]}" is not a known back end. Use one of {", ".join(TRANSPORTS)}.')
    return TRANSPORTS[name]


def releases_for(asked: str) -> tuple[str, ...]:
    """List the releases of DeepEP that a [deepep] backend value runs on, the usual one first. "" stands for none."""
    return (TRANSPORTS[asked].releases or ("",)) if asked in TRANSPORTS else RELEASES


def hints(asked: str, release: str) -> list[str]:
    """Name the transports that only this release has, and that `auto` and `deepep` pass over."""
    offered = [transport for transport in TRANSPORTS.values() if release in transport.releases]
    others = [other for other in offered[1:] if other.releases == (release,) and asked not in TRANSPORTS]
    return [f'this DeepEP also has {other.title}. To use it, set [deepep] backend = "{other.name}"' for other in others]


def choose_transport(asked: str, on_gpu: bool, num_ranks: int, release: str = "") -> tuple[Transport, str]:
    """Return the transport for a [deepep] backend value, and the release of DeepEP that it runs on, if any.

    DeepEP is imported only if it is needed and no `release` is given. One rank has nobody to send to.
    """
    if asked == "auto" and (not on_gpu or num_ranks == 1):
        return PLAIN, ""
    named = None if asked in ("auto", "deepep") else transport_named(asked)
    if named and not named.releases:
        return named, ""
    release = release or find_deep_ep(asked).release
    offered = [transport for transport in TRANSPORTS.values() if release in transport.releases]
    if named and named not in offered:
        raise InputError(
            f"DeepEP's release {release} has no {asked} back end, as it lacks {named.buffer_title}. "
            f'Use release {" or ".join(sorted(named.releases))}, or set [deepep] backend = "{offered[0].name}".'
        )
    return named or offered[0], release
