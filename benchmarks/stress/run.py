"""One seeded run: a first start that is disturbed, a second on the same cache, and the checks after each."""

import contextlib
import json
import multiprocessing.forkserver
import os
import signal
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks.stress import rank
from benchmarks.stress.plot import LONG_PAUSE_S, RANKS, SHORT_PAUSE_S, WRONG, Knobs, Plot
from benchmarks.stress.processes import CHILD, descendants, send
from tests.support.deep_ep_env import CallLog

NEVER = (
    HANG := "hangs",
    ORPHAN := "orphan processes",
    DISAGREEMENT := "starts whose ranks disagree",
    TORN := "torn files",
    HEALTHY_BANNED := "healthy settings banned",
    SLOWER := "starts that ended on settings slower than their baseline",
    BROKEN := "starts that ended on a broken setting",
    UNFINISHED := "tunes that did not finish",
    PAUSE_BLAMED := "pauses taken for a failure",
    ERROR := "unexpected errors",
)
_ORPHAN_S = 5


class Run:
    def __init__(self, seed: int, folder: Path, hang_s: float) -> None:
        self._plot, self._folder, self._hang_s = Plot(seed, folder), folder, hang_s
        self._logs: list[CallLog] = []
        self._events = Counter[str]()
        self._new_job()

    def play(self) -> Counter[str]:
        plot, events = self._plot, self._events
        whose = "stated" if "num_sms" in plot.config["deepep"] else "default"
        events[f"baseline: {whose}{', the fastest setting' * plot.baseline_is_fastest}"] += 1
        pair = self._start("first", plot.event)
        if not events[HANG]:
            self._restart() if plot.second_is_elastic else self._new_job()
            if plot.winner_breaks and (winners := [knobs for knobs in pair if knobs not in plot.baseline]):
                plot.broken[plot.rng.choice(winners)] = "corrupt"
                events["planted: a winner that breaks between two starts"] += 1
            self._start("second")
        for fault in self._faults():
            if fault["op"] == "buffer":
                events["planted: a flaky Buffer build"] += 1
            elif _knobs(fault) not in plot.broken:
                events[f"planted: a one-off {fault['kind']}"] += 1
        return events

    def _new_job(self) -> None:
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._restart_counts = [0] * RANKS

    def _restart(self) -> None:
        """Restart as torchrun does: the store stays, and only an agent whose own worker failed counts the restart."""
        for agent in self._plot.rng.sample(range(RANKS), self._plot.rng.choice([0, 1, 1, 1, RANKS])):
            self._restart_counts[agent] += 1
        for key in self._store.list_keys():
            if "epautotune" not in key:  # gloo would dial the addresses of the dead ranks
                self._store.delete_key(key)
        counts = "differ" if len(set(self._restart_counts)) > 1 else "agree"
        self._events[f"planted: an elastic restart whose counts {counts}"] += 1

    def _start(self, name: str, event: str | None = None) -> list[Knobs]:
        """Run the job until it has ended, and return the settings that it ended on."""
        plot, events = self._plot, self._events
        own, log = (CallLog(self._folder, plot.delays, plot.lasting + extra) for extra in ([], plot.passing))
        flaky = None if self._logs else plot.flaky
        self._logs.append(log)
        start = rank.Start(
            log.folder, plot.config, self._store.port, tuple(self._restart_counts), own.env, log.env, flaky
        )
        context = multiprocessing.get_context("forkserver")
        multiprocessing.forkserver.ensure_running()
        helpers = set(descendants([os.getpid()]))  # multiprocessing's own, which outlive every start
        ranks = [context.Process(target=rank.run, args=(start, index), daemon=True) for index in range(RANKS)]
        for process in ranks:
            process.start()
        deadline, struck = time.monotonic() + self._hang_s, None
        try:
            while (live := [p.pid for p in ranks if p.pid and p.is_alive()]) and time.monotonic() < deadline:
                if event and not struck and _lines(log) >= plot.moment:
                    self._strike(struck := event, live)
                    deadline = time.monotonic() + self._hang_s
                time.sleep(0.02)
        finally:
            for process in ranks:
                process.kill()
                process.join()
            events[ORPHAN] += _end_orphans(helpers)
        events["planted: a flaky child start"] += (log.folder / "flaked").exists()
        self._check_cache()
        if live:
            events[HANG] += 1
            return []
        if struck in ("elastic restart", "new job"):
            self._restart() if struck == "elastic restart" else self._new_job()
            return self._start(name)
        outcomes = [json.loads(path.read_text()) for path in log.folder.glob("[0-9].json")]
        return self._judge(name, outcomes, paused="pause" in (struck or ""))

    def _strike(self, event: str, ranks: list[int]) -> None:
        rng = self._plot.rng
        if event == "child":
            number, children = rng.choice([signal.SIGKILL, signal.SIGSTOP]), descendants(ranks, CHILD)
            send(number, rng.sample(children, min(len(children), 1)))
            self._events[f"planted: {number.name} to a child"] += bool(children)
        elif "pause" in event:
            pause_s = LONG_PAUSE_S if event == "long pause" else SHORT_PAUSE_S
            send(signal.SIGSTOP, job := [*ranks, *descendants(ranks)])
            time.sleep(pause_s)
            send(signal.SIGCONT, rng.sample(job, len(job)))
            self._events[f"planted: a pause of {pause_s} s"] += 1
        else:
            number = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
            send(number, ranks)
            self._events[f"planted: {number.name} to the ranks"] += 1

    def _faults(self) -> list[dict[str, Any]]:
        return [fault for log in self._logs for fault in log.events("fault")]

    def _judge(self, name: str, outcomes: list[dict[str, Any]], paused: bool) -> list[Knobs]:
        plot, events = self._plot, self._events
        events[ORPHAN] += sum(outcome["children"] for outcome in outcomes)
        results, faults = [outcome.get("result") for outcome in outcomes], self._logs[-1].events("fault")
        if len(outcomes) < RANKS:
            events[ERROR] += 1
        elif any(result != results[0] for result in results):
            events[DISAGREEMENT] += 1
        elif (result := results[0]) is None:
            earned = any(fault["kind"] in WRONG and _knobs(fault) in plot.baseline for fault in faults)
            refused = earned and all("settings fail too" in outcome["error"] for outcome in outcomes)
            events[f"{name} start: refused, as the baseline itself gave wrong output" if refused else ERROR] += 1
        else:
            pair = [_knobs({**result[op], "op": op}) for op in ("dispatch", "combine")]
            tuning = result.get("tuning") or {}
            events[SLOWER] += plot.is_slower(pair)
            events[BROKEN] += any(knobs in plot.broken for knobs in pair)
            events[UNFINISHED] += tuning.get("finished") is False
            events[PAUSE_BLAMED] += paused and not faults and tuning.get("restarts", 0) > 0
            ended_on = "the baseline" if pair == plot.baseline else "other settings"
            events[f"{name} start: source={result['source']}, on {ended_on}"] += 1
            return pair
        return []

    def _check_cache(self) -> None:
        torn, banned = 0, set()
        for path in (self._folder / "cache").rglob("*.json"):
            try:
                record = json.loads(path.read_text())
            except ValueError:
                torn += 1
                continue
            if path.parent.parent.name == "fatal":
                banned.add(_knobs(record))
        broken = self._plot.broken.keys()
        self._events |= Counter(
            {TORN: torn, HEALTHY_BANNED: len(banned - broken), "broken settings banned": len(banned & broken)}
        )


def _knobs(record: dict[str, Any]) -> Knobs:
    return record["op"], record.get("num_sms", 0), record.get("nvl_chunk", 0)


def _lines(log: CallLog) -> int:
    return sum(path.read_bytes().count(b"\n") for path in log.folder.glob("*.jsonl"))


def _end_orphans(helpers: set[int]) -> int:
    """Kill and count whatever the job has left running, by any name: a worker's compiler is an orphan too."""
    deadline = time.monotonic() + _ORPHAN_S
    while (left := set(descendants([os.getpid()])) - helpers) and time.monotonic() < deadline:
        time.sleep(0.05)
    send(signal.SIGKILL, left)
    deadline = time.monotonic() + _ORPHAN_S
    while left.intersection(descendants([os.getpid()])) and time.monotonic() < deadline:
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):  # what this process has adopted would stay as zombies
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return len(left)
