"""Choosing the CPU double of deep_ep, planting delays and faults in it, and reading its call log.

EPAUTOTUNE_TEST_DEEP_EP may name the folder of another CPU deep_ep that obeys the same variables.
"""

import json
import os
import uuid
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOUBLE = os.environ.get("EPAUTOTUNE_TEST_DEEP_EP") or str(ROOT / "tests" / "double")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def double_env(release="1", **settings):
    """The environment in which `import deep_ep` finds the double. `hang_s=5` sets DEEP_EP_STANDIN_HANG_S."""
    extra = {f"DEEP_EP_STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    return {**LOOPBACK, "PYTHONPATH": os.pathsep.join([DOUBLE, str(ROOT)]), "DEEP_EP_STANDIN": release, **extra}


class CallLog:
    """A fresh log folder and scenario. Put `env` into the ranks' environment; the double reads it at each call."""

    def __init__(self, folder, delays=(), faults=()):
        self.folder = Path(folder) / f"calls-{uuid.uuid4().hex[:8]}"
        self.folder.mkdir(parents=True)
        scenario = self.folder / "scenario.json"
        scenario.write_text(json.dumps({"delays": list(delays), "faults": list(faults)}))
        self.env = {"DEEP_EP_STANDIN_LOG": str(self.folder), "DEEP_EP_STANDIN_SCENARIO": str(scenario)}

    def events(self, *names, **fields):
        lines = [line for file in self.folder.glob("*.jsonl") for line in file.read_text().split("\n")[:-1]]
        records = sorted(map(json.loads, lines), key=lambda record: record["time"])
        named = [record for record in records if not names or record["event"] in names]
        return [record for record in named if all(record.get(key) == value for key, value in fields.items())]
