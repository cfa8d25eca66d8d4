"""Which combination to launch next, when a launch has shown enough, and who has won. It starts no process.

Each combination is launched once. Launches differ by more than steps do, so that only finds the leaders. They then take
turns with the baseline, and the gain comes from those rounds alone, with a whole launch as one sample.
"""

from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from epautotune.search.problem import LOOKS, paired_gain

STEPS, WARMUP_STEPS, LEAST_STEPS = 30, 8, 4
_LEADERS, _ROUNDS = 2, 9
_LEAST_ROUNDS = 3  # for a win. The interval of two is too wide to say how much is gained
_STILL_WARMING = 1.1  # times the steps that follow
_REACH = 0.02  # how far behind one launch can be by chance
# Two-sided. The first test asks for more, as a third of its rounds also chose the leader.
_EARLY_CONFIDENCE, _CONFIDENCE = 0.99, 0.97
_NEGLIGIBLE = 0.01  # a gain this small is not worth more launches

Steps = Sequence[float]


class Outcome(NamedTuple):
    winner: int  # the baseline is 0
    gains: dict[int, tuple[float, float, float]]  # of those that were repeated, each with its interval


def good_steps(times_s: Steps) -> list[float]:
    """Drop the warm-up: the first steps, and then all that are far slower than the latest."""
    good = list(times_s[WARMUP_STEPS:])
    while good and good[0] > _STILL_WARMING * median(good[-LEAST_STEPS:]):
        del good[0]
    return good


def step_time(steps_s: Steps) -> float:
    """Return the mean without the slowest tenth. A rare checkpoint drops out, and frequent stalls count."""
    return fmean(sorted(steps_s)[: max(len(steps_s) * 9 // 10, 1)])


def is_slower(steps_s: Steps, rival_s: Steps) -> bool:
    """Tell whether a launch's good steps so far are clearly slower than the same steps of a rival."""
    count = max((look for look in LOOKS if look <= min(len(steps_s), len(rival_s))), default=0)
    return count > 0 and paired_gain(steps_s[:count], rival_s[:count])[2] < 0


def _ratio(steps_s: Steps, other_s: Steps) -> float:
    """Compare over the steps that both have, as a job's steps drift."""
    return step_time(steps_s[: len(other_s)]) / step_time(other_s[: len(steps_s)])


def race(count: int, launch: Callable[[int, Steps], Steps]) -> Outcome:
    """Find the fastest of `count` combinations.

    `launch(index, rival_s)` returns a launch's good steps, or none if it fails. It may stop once it `is_slower` than
    the rival. It must raise if the baseline fails.
    """
    first = best = launch(0, ())
    ratios: dict[int, list[float]] = {}  # of each launch, to the baseline's first
    for index in range(1, count):
        if steps_s := launch(index, best):
            ratios[index] = [_ratio(steps_s, first)]
            best = steps_s if len(steps_s) >= len(best) and _ratio(steps_s, best) < 1 else best
    gains: dict[int, tuple[float, float, float]] = {}
    while leaders := _leading(ratios, [1.0])[:_LEADERS]:
        if (winner := _rounds(leaders, ratios, gains, first, launch)) is not None:
            return Outcome(winner, gains)
    return Outcome(0, gains)


def _leading(ratios: dict[int, list[float]], baseline: list[float]) -> list[int]:
    """List those that may still be the fastest, best first. More launches leave less to chance."""
    means = {index: fmean(ratios[index]) for index in ratios}
    least = min([fmean(baseline), *means.values()])
    return [one for one in sorted(means, key=means.__getitem__) if means[one] < least * (1 + _REACH / len(ratios[one]))]


def _rounds(
    leaders: list[int],
    ratios: dict[int, list[float]],
    gains: dict[int, tuple[float, float, float]],
    first: Steps,
    launch: Callable[[int, Steps], Steps],
) -> int | None:
    """Repeat the leaders and the baseline, and return the winner. None if the leaders fail: others get their turn."""
    baseline = [1.0]
    for turn in range(1, _ROUNDS + 1):
        for index in [0, *leaders][:: 1 if turn % 2 else -1]:  # which cancels drift
            if steps_s := launch(index, ()):
                (ratios[index] if index else baseline).append(_ratio(steps_s, first))
            else:
                del ratios[index]
                gains.pop(index, None)
        if not (alive := {index: ratios[index] for index in leaders if index in ratios}):
            return None
        confidence = _EARLY_CONFIDENCE if turn <= _LEAST_ROUNDS else _CONFIDENCE
        gains |= {index: paired_gain(own[-turn:], baseline[1:], confidence) for index, own in alive.items()}
        leaders = _leading(alive, baseline)[:1]  # one round settles which of them goes on
        if leaders and turn >= _LEAST_ROUNDS and gains[leaders[0]][1] > 0:
            return leaders[0]
        if not leaders or (turn > 1 and gains[leaders[0]][0] < _NEGLIGIBLE):
            break
    return 0
