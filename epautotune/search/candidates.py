"""The Cartesian grid, less what the rules and the memory limit drop, and the one Buffer that serves it."""

import itertools
import math
import operator
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.files import MB
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import Axes, Breach, Target, check_shape, first_breach, why_illegal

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
                answers[knobs] = first_breach(rules, target, setting)
            if breach := answers[knobs]:
                excluded[breach.reason].append(setting)
                breaches[breach] += 1
                break
        else:
            legal.append(setting)
    if not legal:
        breach = breaches.most_common(1)[0][0]
        key, values = target.transport.search_key(start.op, breach.axis), str(list(axes[breach.axis]))
        raise InputError(
            f"{config.origin}: [deepep.search] {key} = {textwrap.shorten(values, 80, placeholder=' ...')} "
            f"leaves nothing to try: {breach.reason}."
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
