"""What one seed plants: the time of each setting, the baseline, the faults, and what is done to the job."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from tests.tuning import planted

RANKS = 2
TRIAL_S, STARTUP_S, SILENCE_S = 2, 4, 5  # a peer may be silent for the sum of the last two
SHORT_PAUSE_S, LONG_PAUSE_S = 3, 14  # longer than a trial may take, and than a peer may be silent
WRONG = ("corrupt", "stale")
_KINDS = ("hang", "trap", "late_trap", "kill", "raise", "oom", *WRONG)
_CHUNKS = {"dispatch": (24, 8, 16), "combine": (10, 2, 8)}  # DeepEP's default, and then the axis
_SMS = (20, 24, 32)  # DeepEP's default first
_STEP_MS = 4

Knobs = tuple[str, int, int]  # op, num_sms, nvl_chunk


class FlakyStart(NamedTuple):
    rank: int
    number: int  # of that rank's children
    refused: bool  # no process starts; otherwise it dies in its imports


class Plot:
    """At most one passing fault strikes a trial, as two in a row are fair grounds for a ban."""

    def __init__(self, seed: int, folder: Path) -> None:
        rng = self.rng = random.Random(seed)
        stated, axis = rng.choice([None, 24, 32, 32]), rng.choice([[24], [24], [32], [24, 32]])
        self.baseline: list[Knobs] = [(op, stated or _SMS[0], chunks[0]) for op, chunks in _CHUNKS.items()]
        self.config = planted.config(
            RANKS,
            {"num_sms": axis},
            cache_dir=str(folder / "cache"),
            autotune_warmup=1,
            autotune_repeat=3,
            trial_timeout_s=TRIAL_S,
            startup_timeout_s=STARTUP_S,
            **({"num_sms": stated} if stated else {}),
        )
        self.baseline_is_fastest = rng.random() < 0.4
        self.ms = {
            (op, sms, chunk): _STEP_MS * rng.randint(self.baseline_is_fastest, 3)
            for op, chunks in _CHUNKS.items()
            for sms in _SMS
            for chunk in chunks
        }
        self.ms |= dict.fromkeys(self.baseline, 0 if self.baseline_is_fastest else 2 * _STEP_MS)

        self.broken: dict[Knobs, str] = {}
        if rng.random() < 0.3:
            op = rng.choice(list(_CHUNKS))
            self.broken[op, rng.choice(axis), rng.choice(_CHUNKS[op][1:])] = rng.choice(["trap", "kill", "corrupt"])
        self.event = rng.choice(
            [None] * 3 + ["pause"] * 2 + ["elastic restart"] * 2 + ["long pause", "new job", "child", "child"]
        )
        self.moment = rng.randrange(1, 150)  # in lines of the double's log
        self.passing: list[dict[str, Any]] = []
        if self.event is None or (self.event != "child" and rng.random() < 0.4):
            self._plant_once(folder, rng.choice(list(_CHUNKS)), rng.choice(_KINDS), rng.randrange(40))
        if rng.random() < 0.25:
            self._plant_once(folder, "buffer", rng.choice(["raise", "kill"]), rng.randrange(2))
        flaky = FlakyStart(rng.randrange(RANKS), rng.choice([0, 0, 1]), rng.random() < 0.3)
        self.flaky = flaky if rng.random() < 0.3 else None
        self.second_is_elastic, self.winner_breaks = rng.random() < 0.4, rng.random() < 0.4

    def _plant_once(self, folder: Path, event: str, kind: str, after: int) -> None:
        when = {"event": event, "rank": self.rng.randrange(RANKS)}
        self.passing.append({"when": when, "kind": kind, "after": after, "once": str(folder / f"fired-{event}")})

    @property
    def delays(self) -> list[dict[str, Any]]:
        return [{"when": _matching(knobs), "ms": ms} for knobs, ms in self.ms.items() if ms]

    @property
    def lasting(self) -> list[dict[str, Any]]:
        return [{"when": _matching(knobs), "kind": kind} for knobs, kind in self.broken.items()]

    def is_slower(self, pair: list[Knobs]) -> bool:
        return sum(self.ms[knobs] for knobs in pair) > sum(self.ms[knobs] for knobs in self.baseline)


def _matching(knobs: Knobs) -> dict[str, Any]:
    return dict(zip(("event", "num_sms", "nvl_chunk"), knobs, strict=True))
