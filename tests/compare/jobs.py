"""Reading what job.py leaves behind."""

import json
from pathlib import Path

JOB = Path(__file__).with_name("job.py")


def started(folder):
    path = folder / "started.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def living(folder):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return [one["pid"] for one in started(folder) if alive(one["pid"])]
