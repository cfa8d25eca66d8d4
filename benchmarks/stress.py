"""Plants faults at random moments of isolated tunes on the test double, and counts what must never happen.

Run from the repository's root: python -m benchmarks.stress [--runs 50] [--seed 0]
"""

import argparse
import contextlib
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.deep_ep_env import CallLog, double_env
from tests.support.ranks import Ranks
from tests.tuning import planted

KINDS = ("hang", "trap", "late_trap", "kill", "raise", "corrupt", "stale", "oom")
NEVER = ("hangs", "orphan processes", "runs whose ranks disagree", "torn files", "unexpected errors", "failed winners")
ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
REFUSED = "ended with an error, as the default itself gave wrong output"
HANG_S = 150


def start_job(config: dict, env: dict[str, str]) -> str:
    """The hook's decision on one rank. No Buffer is built here, so a fault that never fired cannot strike it."""
    import torch.distributed as dist

    from epautotune import RunError
    from epautotune.hook import resolve

    logging.getLogger("epautotune").setLevel(logging.ERROR)
    os.environ.update(env)
    try:
        return resolve(config, dist.group.WORLD).to_json()
    except RunError as error:
        if "the default settings fail too" in str(error) and "differed from the right answer" in str(error):
            return REFUSED
        raise


def children_of(log: CallLog) -> list[int]:
    """Live processes that were started with this run's environment."""
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if str(log.folder).encode() in environ.read_bytes():
                found.append(int(environ.parent.name))
    return found


def strike(log: CallLog, calls: int, victim: str, number: int, rng: random.Random, over: threading.Event) -> bool:
    """Signal a child, or every rank, once the log holds that many calls."""
    while len(events := log.events("dispatch", "combine")) < calls:
        if over.wait(0.05):
            return False
    pids = {event["ppid"] for event in events} if victim == "ranks" else rng.sample(children_of(log) or [None], 1)
    for pid in filter(None, pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return True


def torn_files(folder: Path) -> int:
    torn = 0
    for path in folder.rglob("*.json"):
        try:
            json.loads(path.read_text())
        except ValueError:
            torn += 1
    return torn


def one_run(ranks: Ranks, folder: Path, rng: random.Random) -> Counter[str]:
    faults = [
        {
            "when": {"event": rng.choice(["dispatch", "combine"]), "rank": rng.randrange(ranks.size)},
            "kind": rng.choice(KINDS),
            "after": rng.randrange(50),
            "once": str(folder / f"fired-{index}"),
        }
        for index in range(rng.choice([1, 1, 2]))
    ]
    log = planted.slow_elsewhere(folder, ms=5, faults=faults)
    config = planted.config(ranks.size, trial_timeout_s=3, cache_dir=str(folder / "cache"))
    victim, number = rng.choice(
        [(None, 0)] * 4 + [("child", signal.SIGKILL), ("child", signal.SIGSTOP)] + [("ranks", s) for s in ENDINGS]
    )
    tally: Counter[str] = Counter()
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        struck = pool.submit(strike, log, rng.randrange(1, 200), victim, number, rng, over) if victim else None
        texts = attempt(ranks, config, log, tally)
        over.set()
    if struck and struck.result():
        tally[f"{signal.Signals(number).name} to {'a child' if victim == 'child' else 'the ranks'}"] += 1
    if struck and struck.result() and victim == "ranks":
        ranks.stop()
        tally["orphan processes"] += orphans(log)
        texts = attempt(ranks, config, log, tally)
    tally["orphan processes"] += orphans(log)
    tally["torn files"] += torn_files(folder / "cache")
    tally.update(f"planted {event['kind']}" for event in log.events("fault"))
    if not texts:
        tally["unexpected errors"] += 1
        return tally
    if REFUSED in texts:
        tally[REFUSED if set(texts) == {REFUSED} else "runs whose ranks disagree"] += 1
        return tally
    result = json.loads(texts[0])
    failed = {(t["op"], t["num_sms"], t["nvl_chunk"]) for t in result["trials"] if t["status"] != "ok"}
    tally["runs whose ranks disagree"] += any(json.loads(text) != result for text in texts)
    tally["failed winners"] += any((op, *knobs) in failed for op, knobs in planted.winners_of(result).items())
    tally[f"ended with source={result['source']}"] += 1
    return tally


def attempt(ranks: Ranks, config: dict, log: CallLog, tally: Counter[str]) -> list[str]:
    began = time.monotonic()
    try:
        return ranks.run(start_job, config, log.env, timeout_s=HANG_S)
    except (AssertionError, EOFError, OSError) as error:
        tally["hangs"] += time.monotonic() - began >= HANG_S
        print(f"the ranks ended: {str(error).strip().splitlines()[-1:]}", file=sys.stderr)
        return []


def orphans(log: CallLog) -> int:
    deadline = time.monotonic() + 10
    while (left := children_of(log)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    return len(left)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job the ranks would ignore it
    ranks, total = Ranks(2, double_env()), Counter[str]()
    try:
        for run in range(args.runs):
            with tempfile.TemporaryDirectory() as folder:
                tally = one_run(ranks, Path(folder), random.Random(f"{args.seed}/{run}"))
            print(f"run {run + 1}: {', '.join(+tally)}", file=sys.stderr)
            total.update(tally)
    finally:
        ranks.stop()
    for name in [*sorted(total.keys() - NEVER), *NEVER]:
        print(f"{total[name]:4d}  {name}")
    return int(any(total[name] for name in NEVER))


if __name__ == "__main__":
    sys.exit(main())
