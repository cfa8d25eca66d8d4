"""What a search is given, and how its times become a choice.

In order: the grid less what the rules and the memory drop, the problem, the curve over SM counts, the pick and the
finalists, averages that a spike cannot move, and the confirmation.
"""

from __future__ import annotations

import itertools
import math
import operator
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Protocol

from epautotune.errors import InputError, RunError
from epautotune.files import MB
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import Axes, Breach, Target, check_shape, why_illegal

if TYPE_CHECKING:  # a replay needs no config, which is slow to import
    from epautotune.config.schema import Config, DeepEP

MAX_GRID_POINTS = 1_000_000
Excluded = dict[str, list[Setting]]  # by reason


@dataclass(frozen=True)
class Space:
    axes: dict[Op, Axes]
    candidates: dict[Op, list[Setting]]  # sorted, the baseline among them
    excluded: Excluded
    default: Pair
    baseline: Pair
    size: BufferSize  # fits every candidate
    max_sms: int | None  # the most that a winner may use
    short_of_memory: bool  # free memory, not the config, cost it candidates that could have won
    notes: list[str]  # on the candidates that do not fit


def build_space(target: Target, config: Config, free_bytes: int | None = None) -> Space:
    """List the candidates. `free_bytes` is what the Buffer may take of the GPU's memory, where that is known."""
    check_shape(target, config.origin)
    default, baseline = target.default(config.deepep), target.untuned(config.deepep)
    axes = {op: target.transport.axes(target, config.deepep, op) for op in OPS}
    points = sum(math.prod(map(len, axes[op].values())) for op in OPS)
    if points > MAX_GRID_POINTS:
        raise InputError(
            f"{config.origin}: [deepep.search] spans {points:,} points, above the limit of {MAX_GRID_POINTS:,}. "
            "Shorten its lists."
        )

    excluded: Excluded = defaultdict(list)
    legal = [s for start in default for s in _legal(target, config, start, axes[start.op], excluded)]
    legal = _distinct(target, config, legal, excluded)
    legal += [s for s in default if s not in baseline and s not in legal and not why_illegal(target, s)]
    kept = _in_room(target, legal, excluded)
    least, limit_mb, notes = target.size(baseline), config.deepep.search.max_buffer_mb, list[str]()
    if limit_mb is not None and not target.transport.fixed_bytes:
        if least.total_bytes > (allowed := int(limit_mb * MB)):
            raise InputError(
                f"{config.origin}: [deepep.search] max_buffer_mb = {limit_mb:g} is too little for the baseline, which "
                f"every candidate is compared with. Raise it to {math.ceil(least.total_bytes / MB)} or more."
            )
        kept, notes = _within(target, kept, least, allowed, f"are allowed by max_buffer_mb = {limit_mb:g}", excluded)
    fitting, over_memory = kept, list[str]()
    if free_bytes is not None:
        if least.total_bytes > (free_bytes := max(free_bytes, 0)):
            raise RunError(
                f"even the baseline needs {least.total_bytes:,} bytes, and {free_bytes:,} are free on the fullest GPU. "
                "Tune before the model is loaded"
            )
        fitting, over_memory = _within(target, kept, least, free_bytes, "are free on the fullest GPU", excluded)
    candidates = _by_op(target, [*fitting, *(setting for setting in baseline if setting not in fitting)], excluded)
    size = target.size(alike[0] for alike in _size_classes(target, itertools.chain(*candidates.values())))
    max_sms = _max_sms(target, config, max(candidates[op][0].num_sms for op in OPS))
    dropped = set(kept).difference(fitting) if over_memory else ()
    is_short = any(setting.num_sms <= (max_sms or setting.num_sms) for setting in dropped)
    return Space(axes, candidates, dict(excluded), default, baseline, size, max_sms, is_short, over_memory + notes)


def at_own_sms(target: Target, config: Config, space: Space) -> list[Setting]:
    """List the candidates' other knobs at the baseline's SM counts, which the grid may lack, unless the user's does."""
    listed, settings = config.deepep.search.num_sms, set(space.baseline)
    for own in space.baseline:
        if not listed or own.num_sms in listed:
            moved = {setting._replace(num_sms=own.num_sms) for setting in space.candidates[own.op]}
            legal = (setting for setting in moved if not why_illegal(target, setting))
            settings.update(s for s in legal if space.size.covering(target.size([s])) == space.size)
    return sorted(settings)


def _legal(target: Target, config: Config, start: Setting, axes: Axes, excluded: Excluded) -> list[Setting]:
    names, legal, breaches = list(start.axes), list[Setting](), Counter[Breach]()
    questions = [
        (rules, operator.itemgetter(*map(names.index, read)), dict[object, Breach | None]())
        for read, rules in target.transport.rules.items()
    ]
    for point in itertools.product(*([(n, value) for value in axes.get(n, [start.axes[n]])] for n in names)):
        setting = Setting(start.op, point[0][1], point[1:], start.pinned)
        for rules, read, answers in questions:
            if (knobs := read(point)) not in answers:
                answers[knobs] = next(rules(target, setting), None)
            if breach := answers[knobs]:
                excluded[breach[1]].append(setting)
                breaches[breach] += 1
                break
        else:
            legal.append(setting)
    if not legal:
        axis, reason = breaches.most_common(1)[0][0]
        key, values = target.transport.search_key(start.op, axis), str(list(axes[axis]))
        raise InputError(
            f"{config.origin}: [deepep.search] {key} = {textwrap.shorten(values, 80, placeholder=' ...')} "
            f"leaves nothing to try: {reason}."
        )
    return legal


def _distinct(target: Target, config: Config, settings: list[Setting], excluded: Excluded) -> list[Setting]:
    """Where each costs a compile, keep the smallest of the settings that do the same, and what the user listed."""
    transport, search = target.transport, config.deepep.search
    if not transport.compiles:
        return settings
    kept, firsts, baseline = list[Setting](), dict[Setting, Setting](), target.untuned(config.deepep)
    for setting in settings:
        first = firsts.setdefault(transport.effective(target, setting), setting)
        changed = [axis for axis, value in setting.axes.items() if value != first.axes[axis]]
        listed = any(getattr(search, transport.search_key(setting.op, axis)) for axis in changed)
        needless = changed and not listed and setting not in baseline
        (excluded[f"a smaller {changed[0]} does the same"] if needless else kept).append(setting)
    return kept


def _in_room(target: Target, settings: list[Setting], excluded: Excluded) -> list[Setting]:
    if target.room is None:
        return settings
    kept: list[Setting] = []
    for alike in _size_classes(target, settings):
        fits = target.room.covering(target.size(alike[:1])) == target.room
        (kept if fits else excluded["the framework's buffer has no room for it"]).extend(alike)
    return kept


def _size_classes(target: Target, settings: Iterable[Setting]) -> list[list[Setting]]:
    """Group settings by the knobs that decide the buffer's size."""
    classes, knobs = defaultdict[object, list[Setting]](list), operator.attrgetter(*target.transport.sized_by)
    for setting in settings:
        classes[knobs(setting), setting.pinned].append(setting)
    return list(classes.values())


def _within(
    target: Target, settings: list[Setting], size: BufferSize, limit_bytes: int, why: str, excluded: Excluded
) -> tuple[list[Setting], list[str]]:
    """Grow one Buffer from `size` while it stays within the limit. Also returns a note on the rest."""
    kept, reasons = list[Setting](), []
    for alike in sorted(_size_classes(target, settings), key=lambda alike: target.size(alike[:1]).total_bytes):
        grown = size.covering(target.size(alike[:1]))
        if grown.total_bytes <= limit_bytes:
            size, kept = grown, kept + alike
        else:
            reasons.append(f"the Buffer would need {grown.total_bytes:,} bytes, and {limit_bytes:,} {why}")
            excluded[reasons[-1]] += alike
    return kept, [f"{len(settings) - len(kept)} candidates do not fit. For the smallest, {one}." for one in reasons[:1]]


def _by_op(target: Target, settings: list[Setting], excluded: Excluded) -> dict[Op, list[Setting]]:
    """Sort the candidates by op. Where the ops share num_sms, only counts that have candidates for both are kept."""
    shared = set.intersection(*({s.num_sms for s in settings if s.op == op} for op in OPS))
    candidates: dict[Op, list[Setting]] = {op: [] for op in OPS}
    for setting in sorted(settings):
        if setting.num_sms in shared or not target.transport.shares_sms:
            candidates[setting.op].append(setting)
        else:
            excluded["the other op has no legal setting at this num_sms"].append(setting)
    return candidates


def _max_sms(target: Target, config: Config, fewest: int) -> int | None:
    search = config.deepep.search
    if search.max_sms is None:
        uncapped = search.num_sms or target.transport.plain
        return None if uncapped else max(target.gpu.num_sms // 2, fewest, target.untuned(config.deepep).num_sms)
    if search.max_sms < fewest:
        raise InputError(
            f"{config.origin}: [deepep.search] max_sms = {search.max_sms} leaves nothing to pick: "
            f"the smallest candidate uses {fewest} SMs. Raise it, or list smaller values in num_sms."
        )
    return search.max_sms


class OutOfTime(Exception):
    """Raised by a timer whose budget is spent. The search then answers with what it has."""


class Timer(Protocol):
    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        """Return `count` times in microseconds, after `warmup` untimed calls. A setting's first call is never timed.

        An empty list means that the setting must not be picked, even if it gave samples earlier.
        """


@dataclass(frozen=True)
class Problem:
    candidates: Mapping[Op, Sequence[Setting]]  # one op or both; sorted; the grid may have gaps
    default: Mapping[Op, Setting]  # among the candidates; empty where there is none
    max_sms: int | None = None
    sm_tolerance: float = 0.0
    warmup: int = 5  # the most that one request may ask for
    repeat: int = 10
    costly: bool = False  # each new candidate costs a compile, so try few
    shares_sms: bool = True  # otherwise each op gets an SM count of its own
    dear_counts: bool = False  # a new SM count costs more compiles than another new setting
    listed: bool = False  # the user chose the SM counts, so even a costly search tries each
    objective: str = "transfer"  # the search ignores it, but the others time their finalists afterwards

    @classmethod
    def of(cls, space: Space, target: Target, deepep: DeepEP) -> Problem:
        search, transport = deepep.search, target.transport
        return cls(
            space.candidates,
            dict(zip(OPS, space.baseline, strict=True)),
            space.max_sms,
            search.sm_tolerance,
            deepep.autotune_warmup,
            deepep.autotune_repeat,
            costly=transport.compiles and search.strategy != "grid",
            shares_sms=transport.shares_sms,
            dear_counts=any(transport.kernels(target, op).per_count for op in OPS),
            listed=bool(search.num_sms),
            objective=search.objective,
        )

    @property
    def tolerance(self) -> float:
        """What fewer SMs may cost against the best time measured. A costly search may have missed a better one."""
        return self.sm_tolerance * 2 / 3 if self.costly else self.sm_tolerance

    def finalist_trials(self, op: Op) -> tuple[int, int]:
        """Return how many settings of `op`, and how many SM counts, the finalists may add to a costly search."""
        if self.objective != "step":
            return (1, 1) if self.objective == "overlap" else (0, 0)  # one below the default's SMs
        counts = 1 + (not self.allows(self.candidates[op][-1].num_sms))  # and one above the cap
        # Home has other knobs than the default, and ops with their own counts may lack them at more SMs.
        knobs = len({setting.swept for setting in self.candidates[op]}) > 1
        return counts + knobs * (1 if self.shares_sms else 2), counts

    def allows(self, num_sms: int) -> bool:
        return self.max_sms is None or num_sms <= self.max_sms

    def among(self, settings: Collection[Setting]) -> Problem:
        """Return the same problem with these candidates alone."""
        by_op = {op: sorted(setting for setting in settings if setting.op == op) for op in OPS}
        return replace(self, candidates={op: some for op, some in by_op.items() if some})

    def parts(self) -> list[Problem]:
        """Split it into the problems that each choose one SM count."""
        alone = (replace(self, candidates={op: settings}) for op, settings in self.candidates.items())
        return [self] if self.shares_sms else list(alone)


@dataclass(frozen=True)
class CurvePoint:
    """The best settings found at one SM count, and their summed time. An op with its own count may use fewer."""

    num_sms: int
    settings: Mapping[Op, Setting]
    time_us: float


@dataclass(frozen=True)
class Outcome:
    pick: CurvePoint | None  # None when no SM count within `max_sms` has a usable setting for every op
    curve: Sequence[CurvePoint]  # by SM count, also above `max_sms`
    times_us: Mapping[Setting, float]  # the estimate for every usable setting that was timed
    finished: bool  # False when time ran out


_LOWEST = {"num_sms": 2}  # one channel; every other axis starts at 1


def curve_of(problem: Problem, times_us: Mapping[Setting, float]) -> list[CurvePoint]:
    """Return each op's fastest setting at every SM count that has one for all ops. The first timed wins a tie.

    Where ops have their own counts, one that was not timed at a count keeps its setting from the count below.
    """
    best: dict[int, dict[Op, Setting]] = {}
    for setting, time_us in times_us.items():
        settings = best.setdefault(setting.num_sms, {})
        if setting.op not in settings or time_us < times_us[settings[setting.op]]:
            settings[setting.op] = setting
    if not problem.shares_sms:
        for fewer, num_sms in itertools.pairwise(sorted(best)):
            best[num_sms] = best[fewer] | best[num_sms]
    return [
        CurvePoint(num_sms, settings, sum(times_us[setting] for setting in settings.values()))
        for num_sms, settings in sorted(best.items())
        if len(settings) == len(problem.candidates)
    ]


def pick_point(curve: Sequence[CurvePoint], max_sms: int | None, sm_tolerance: float) -> CurvePoint | None:
    """Return the point with the fewest SMs whose time is within `sm_tolerance` of the best time under the cap."""
    allowed = [point for point in curve if max_sms is None or point.num_sms <= max_sms]
    if not allowed:
        return None
    limit_us = min(point.time_us for point in allowed) * (1 + sm_tolerance)
    return min((point for point in allowed if point.time_us <= limit_us), key=lambda point: point.num_sms)


def pick_of(problem: Problem, times_us: Mapping[Setting, float]) -> CurvePoint | None:
    """Apply the cap and the tolerance to each SM count that the problem has to choose."""
    settings: dict[Op, Setting] = {}
    for part in problem.parts():
        curve = curve_of(part, {s: time_us for s, time_us in times_us.items() if s.op in part.candidates})
        if (point := pick_point(curve, part.max_sms, part.tolerance)) is None:
            return None
        settings |= point.settings
    return CurvePoint(max(s.num_sms for s in settings.values()), settings, sum(times_us[s] for s in settings.values()))


def conclude(problem: Problem, times_us: Mapping[Setting, float], finished: bool) -> Outcome:
    return Outcome(pick_of(problem, times_us), curve_of(problem, times_us), times_us, finished)


def edges(problem: Problem, settings: Mapping[Op, Setting], key_of: Callable[[Op, str], str]) -> list[str]:
    """Return a sentence for each winning value at the end of a swept axis, beyond which a better one may lie."""
    sentences = []
    for op, winner in settings.items():
        candidates, default = problem.candidates[op], problem.default.get(op)
        for axis, value in winner.axes.items():
            # The default joins every grid, so it makes no sweep of a single value. 0 is a mode, not a size.
            swept = {getattr(setting, axis) for setting in candidates if setting != default} - {0}
            if not value or len(swept) < 2:
                continue
            if default and getattr(default, axis):
                swept.add(getattr(default, axis))
            key = key_of(op, axis)
            if value >= max(swept):
                sentences.append(f"{key} = {value} is the largest value tried; a larger one may be faster.")
            elif _LOWEST.get(axis, 1) < value <= min(swept):
                sentences.append(f"{key} = {value} is the smallest value tried; a smaller one may do as well.")
    return list(dict.fromkeys(sentences))


_CHALLENGERS = 4
FEWER = 0.55  # of the baseline's SMs: the best count in the one published sweep where fewer won was half the default


def choose_finalists(
    curve: Sequence[CurvePoint], baseline_sms: int, pick_sms: int, sm_tolerance: float
) -> list[CurvePoint]:
    """Return points on both sides of the baseline, spread up to where more SMs stop making transfers faster."""
    points = {point.num_sms: point for point in curve}
    fewer, more = [n for n in points if n < baseline_sms], [n for n in points if n > baseline_sms]
    chosen = {pick_sms} & points.keys() - {baseline_sms}
    if fewer:
        chosen.add(min(fewer, key=lambda n: log_distance(n, FEWER * baseline_sms)))
    if more and (level := pick_point(curve, None, sm_tolerance)):
        chosen.add(max(level.num_sms, min(more)))
    rest = [n for n in points if n < max(chosen | {baseline_sms}) and n not in chosen | {baseline_sms}]
    while rest and len(chosen) < _CHALLENGERS:
        between = [n for n in rest if n > min(chosen)] or rest
        chosen.add(widest := max(between, key=lambda n: min(log_distance(n, m) for m in chosen | {baseline_sms})))
        rest.remove(widest)
    return [points[n] for n in sorted(chosen)]


def log_distance(one: float, other: float) -> float:
    return abs(math.log(one / other))


# Interference only ever slows a call, so only slow samples count as spikes.
_SPIKE_SIGMAS = 5  # above the fastest eighth, which is itself about one below the mean
_MAD_TO_SIGMA = 1.4826
_LEAST_NOISE = 0.02  # a handful of samples can agree by chance


def log_time(time_us: float) -> float:
    """Return the logarithm, in which noise is the same size at every time. A coarse clock can read 0."""
    return math.log(max(time_us, 1e-9))


def without_spikes(log_times: Sequence[float], noise: float) -> list[float]:
    """Drop the times far above the fastest eighth, which catches even a burst over most of the samples."""
    limit = sorted(log_times)[(len(log_times) - 1) // 8] + _SPIKE_SIGMAS * noise
    return [value for value in log_times if value <= limit]


def estimate(samples: Sequence[float]) -> float:
    """Return the geometric mean of one or more times, less their spikes."""
    logs = sorted(map(log_time, samples))
    middle = median_low(logs)
    noise = _MAD_TO_SIGMA * median_low(abs(value - middle) for value in logs)
    kept = without_spikes(logs, max(noise, _LEAST_NOISE))
    return min(samples) * math.exp(fmean(value - kept[0] for value in kept))


def noise_of(differences: Sequence[float]) -> float:
    """Return one sample's standard deviation, from the absolute differences between repeats of the same settings."""
    limit = _SPIKE_SIGMAS * _MAD_TO_SIGMA * median_low(differences)
    return math.sqrt(fmean(value**2 for value in differences if value <= limit) / 2)


# The one test of whether a setting beats another: rounds that time both, on samples that did not choose it.
CONFIDENCE = 0.99  # of the interval, two-sided
# Each early test is another chance to be fooled, so there are few and they ask for more.
LOOKS, EARLY_CONFIDENCE = (4, 6, 9, 14, 20, 30, 45, 65, 90, 125), 0.998
_NEGLIGIBLE = 0.005  # a gain this small is not worth more rounds
_TRIM = 0.2  # of the rounds, at each end


@dataclass(frozen=True)
class Confirmation:
    better: bool  # the whole interval is above 0
    gain: float  # the share of the default's time that the winner saves
    low: float  # its interval, which is -1 to 1 after fewer than two rounds
    high: float
    rounds: int
    winner_us: Mapping[Op, float]  # empty when time ran out within the first round
    default_us: Mapping[Op, float]


def confirm(
    timer: Timer, winner: Mapping[Op, Setting], default: Mapping[Op, Setting], max_rounds: int
) -> Confirmation | None:
    """Time both sides once a round until the answer is plain or time runs out. Return None if a setting fails."""
    sides, rounds, leads = (winner, default), list[dict[Setting, float]](), list[float]()
    with suppress(OutOfTime):
        while len(rounds) < max_rounds and not _is_plain(leads):
            # The sides take turns to go first, which cancels drift. A setting that they share is timed once.
            order, times_us = sides[::-1] if len(rounds) % 2 else sides, {}
            for setting in dict.fromkeys(side[op] for side in order for op in OPS if op in side):
                if not (samples := timer.sample(setting, 0, 1)):
                    return None
                times_us[setting] = samples[0]
            leads.append(_lead(*(sum(times_us[s] for s in side.values()) for side in sides)))
            rounds.append(times_us)
    if not rounds:
        return Confirmation(False, 0.0, -1.0, 1.0, 0, {}, {})
    gain, low, high = _gain(leads, CONFIDENCE)
    by_op = ({op: estimate([one[setting] for one in rounds]) for op, setting in side.items()} for side in sides)
    return Confirmation(low > 0, gain, low, high, len(rounds), *by_op)


def paired_gain(
    winner_us: Sequence[float], default_us: Sequence[float], confidence: float = CONFIDENCE
) -> tuple[float, float, float]:
    """Return the gain and its interval, from one or more rounds that timed both sides."""
    return _gain([_lead(*times_us) for times_us in zip(winner_us, default_us, strict=True)], confidence)


def _lead(winner_us: float, default_us: float) -> float:
    """Return the winner's lead. Unlike a ratio, it is bounded, and symmetric about 0 when the sides are equal."""
    return (default_us - winner_us) / (default_us + winner_us or 1)


def _is_plain(leads: Sequence[float]) -> bool:
    if len(leads) not in LOOKS:
        return False
    _, low, high = _gain(leads, EARLY_CONFIDENCE)
    return low > 0 or high < _NEGLIGIBLE


def _gain(leads: Sequence[float], confidence: float) -> tuple[float, float, float]:
    """Return the gain and its interval, from the trimmed mean of the leads and its Tukey-McLaughlin error."""
    cut = int(_TRIM * len(leads))
    kept = sorted(leads)[cut : len(leads) - cut]
    lead, margin = sum(kept) / len(kept), math.inf
    if len(kept) > 1:
        import numpy as np  # which `plan` need not wait for

        winsorized = np.clip(leads, kept[0], kept[-1])
        error = math.sqrt(winsorized.var() * len(leads) / (len(kept) * (len(kept) - 1)))
        margin = error * student_quantile(confidence, len(kept) - 1)
    # A lead of -1/3 is a gain of -1: twice the default's time.
    bounds = lead, max(lead - margin, min(lead, -1 / 3)), min(lead + margin, 1)
    gain, low, high = (2 * bound / max(1 + bound, 1e-9) for bound in bounds)
    return gain, low, high


@cache
def student_quantile(confidence: float, freedom: int) -> float:
    """Return the t that holds this share of Student's distribution within -t to t."""
    import numpy as np

    # With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    angles = np.linspace(0, math.pi / 2, 2001)
    masses = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * masses[-1], masses, angles[1:]))
