"""A private copy of the double inside a running process, so that one set of ranks can play every release."""

import contextlib
import importlib
import os
import sys
from unittest import mock

import pytest

from tests.support.deep_ep_env import DOUBLE, double_env

own_double_only = pytest.mark.skipif(
    bool(os.environ.get("EPAUTOTUNE_TEST_DEEP_EP")), reason="needs a feature that only tests/double has"
)


def _take_out_deep_ep():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "deep_ep"}


@contextlib.contextmanager
def fresh_deep_ep(release="1", env=None, folder=DOUBLE, **settings):
    """`import deep_ep` loads `folder`'s anew in here. Its state, a trap included, is gone afterwards."""
    earlier = _take_out_deep_ep()
    try:
        with (
            mock.patch.dict(os.environ, {**double_env(release, **settings), **(env or {})}),
            mock.patch.object(sys, "path", [str(folder), *sys.path]),
        ):
            importlib.invalidate_caches()
            yield
    finally:
        _take_out_deep_ep()
        sys.modules.update(earlier)
