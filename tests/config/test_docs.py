import functools
import json
import re

import pytest

from epautotune.config.load import load_config, schema
from epautotune.config.torchtitan import FLAVORS
from tests.support.deep_ep_env import ROOT

PAGE = (ROOT / "docs/configuration.md").read_text()
SHAPE = {"dim": 256, "num_experts": 8, "top_k": 2}


@pytest.mark.parametrize("table", schema())
def test_every_key_is_documented_with_its_default(table):
    section = PAGE.partition(f"### `[{table}]`")[2].partition("\n##")[0]
    documented = dict(re.findall(r"(?m)^\| `(\w+)` \| (.+?) \| \S", section))
    defaults = functools.reduce(getattr, table.split("."), load_config({"model": SHAPE}))

    def spelt(key):
        value = getattr(defaults, key)
        return "required" if key in SHAPE else "unset" if value is None else f"`{json.dumps(value)}`"

    assert documented == {key: spelt(key) for key in schema()[table]}


def test_every_flavor_is_documented_with_its_shape():
    for name, flavors in FLAVORS.items():
        shapes = (f"`{flavor}` {s['dim']}/{s['num_experts']}/{s['top_k']}" for flavor, s in flavors.items())
        assert f"| `{name}` | {', '.join(shapes)} |" in PAGE
