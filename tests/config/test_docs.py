import functools
import json
import re

import pytest

from epautotune.config.load import load_config, schema
from epautotune.config.models import FLAVORS
from tests.support.deep_ep_env import ROOT

PAGE = (ROOT / "docs/configuration.md").read_text()
SHAPE = {"dim": 256, "num_experts": 8, "top_k": 2}


def default_of(table, key):
    value = functools.reduce(getattr, [*table.split("."), key], load_config({"model": SHAPE}))
    return "" if value is None or key in SHAPE else json.dumps(value)


@pytest.mark.parametrize("table", schema())
def test_every_key_is_documented_with_its_default(table):
    sections = dict(part.split("\n", 1) for part in PAGE.split("\n## "))
    heading = next(heading for heading in sections if f"`[{table}]`" in heading)
    keys = " ".join(re.findall(r"(?m)^(`.*?) \| ", sections[heading]))
    expected = {key: default_of(own, key) for own in re.findall(r"`\[(.+?)\]`", heading) for key in schema()[own]}
    assert dict(re.findall(r"`(\w+)`(?: \(`(.+?)`\))?", keys)) == expected


def test_every_flavor_is_documented():
    for name, flavors in FLAVORS.items():
        assert f"`{name}` | {', '.join(f'`{flavor}`' for flavor in flavors)}\n" in PAGE
