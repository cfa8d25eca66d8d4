"""The installation and the cluster that the environment asks the double to play."""

import functools
import inspect
import os

import torch.distributed as dist

from ._rules import Machine

RELEASE = os.environ.get("DEEP_EP_STANDIN") or "1"
if RELEASE not in ("1.2.1", "1", "2.1", "2.5", "hybrid"):
    raise ImportError(f"DEEP_EP_STANDIN={RELEASE} names no release: use 1.2.1, 1, 2.1, 2.5 or hybrid")
HAS_V2 = RELEASE.startswith("2")


def option(name, default=""):
    """Never cached, so that long-lived ranks can serve tests with different settings."""
    return os.environ.get("DEEP_EP_STANDIN_" + name) or default


def machine():
    return Machine(RELEASE, int(option("SMS", 132)))


def hosts_of(group):
    return [member // int(option("RANKS_PER_HOST", 8)) for member in dist.get_process_group_ranks(group)]


def without(absent):
    """Take the parameters `absent[RELEASE]` out of a function, for callers and for `inspect` alike."""

    def decorate(function):
        kept = [p for p in inspect.signature(function).parameters.values() if p.name not in absent.get(RELEASE, ())]

        @functools.wraps(function)
        def method(*args, **kwargs):
            return function(**signature.bind(*args, **kwargs).arguments)

        method.__signature__ = signature = inspect.Signature(kept)
        return method

    return decorate
