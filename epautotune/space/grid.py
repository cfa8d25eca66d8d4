"""The Cartesian grid, less what the rules and the memory limit drop, and the one Buffer that serves it."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from epautotune.config.schema import Config
from epautotune.config.values import show
from epautotune.errors import InputError, RunError
from epautotune.files import MB
from epautotune.space.axes import Axes, axes_for, search_key
from epautotune.space.defaults import default_pair
from epautotune.space.rules import CHUNK_RULES, SIZE_RULES, SM_RULES, Breach, first_breach, why_illegal
from epautotune.space.settings import AXES, OPS, Op, Pair, Setting
from epautotune.space.shapes import check_shape
from epautotune.space.sizes import BufferSize, buffer_size
from epautotune.space.target import Target

MAX_GRID_POINTS = 1_000_000


@dataclass(frozen=True)
class Space:
    axes: dict[Op, Axes]
    candidates: dict[Op, list[Setting]]  # sorted, the default among them
    excluded: dict[str, list[Setting]]  # by reason
    default: Pair
    size: BufferSize  # fits every candidate
    max_sms: int | None  # the most that a winner may use
    short_of_memory: bool = False  # free memory, not the config, cost it candidates that could have won


class _Limit(NamedTuple):
    bytes: int
    described: str


def untuned_pair(target: Target, config: Config) -> Pair:
    """DeepEP's own table, at [deepep] num_sms where that is set."""
    check_shape(target, config.origin)
    pair, num_sms = default_pair(target, config.deepep), config.deepep.num_sms
    if num_sms:
        pair = Pair(*(setting._replace(num_sms=num_sms) for setting in pair))
    _check_legal(target, pair, config, "num_sms, nvl_buffer_size or rdma_buffer_size")
    return pair


def _check_legal(target: Target, pair: Pair, config: Config, keys: str) -> None:
    for setting in pair:
        if reason := why_illegal(target, setting):
            raise InputError(f"{config.origin}: {setting} cannot run: {reason}. Change [deepep] {keys}.")


def build_space(target: Target, config: Config, free_bytes: int | None = None) -> Space:
    """`free_bytes` is what the Buffer may take of the GPU's memory, where that is known."""
    check_shape(target, config.origin)
    default = default_pair(target, config.deepep)
    _check_legal(target, default, config, "nvl_buffer_size or rdma_buffer_size")
    axes = {op: axes_for(target, config.deepep, op) for op in OPS}
    points = sum(math.prod(map(len, axes[op].values())) for op in OPS)
    if points > MAX_GRID_POINTS:
        raise InputError(
            f"{config.origin}: [deepep.search] spans {points:,} points, above the limit of {MAX_GRID_POINTS:,}. "
            "Shorten its lists."
        )

    excluded: dict[str, list[Setting]] = defaultdict(list)
    legal = [s for start in default for s in _legal(target, config, start, axes[start.op], excluded)]
    kept = _within(target, legal, default, _config_limit(target, config, default), excluded)
    fitting = _within(target, kept, default, _memory_limit(target, default, free_bytes), excluded)
    candidates = _paired({*fitting, *default}, excluded)
    size = buffer_size(target, _size_classes(itertools.chain(*candidates.values())))
    max_sms = _max_sms(target, config, candidates["dispatch"][0].num_sms)
    short_of_memory = any(s.num_sms <= (max_sms or s.num_sms) for s in set(kept).difference(fitting))
    return Space(axes, candidates, dict(excluded), default, size, max_sms, short_of_memory)


def _grid(start: Setting, axes: Axes) -> Iterator[Setting]:
    for sms, nvl, rdma, qps in itertools.product(*(axes.get(axis, [getattr(start, axis)]) for axis in AXES)):
        yield Setting(start.op, sms, nvl, start.nvl_buffer, rdma, start.rdma_buffer, qps)


def _legal(
    target: Target, config: Config, start: Setting, axes: Axes, excluded: dict[str, list[Setting]]
) -> list[Setting]:
    answers: dict[tuple[object, ...], Breach | None] = {}
    legal: list[Setting] = []
    breaches: Counter[Breach] = Counter()
    for setting in _grid(start, axes):
        questions = (
            (SM_RULES, ("sms", setting.num_sms)),
            (CHUNK_RULES, setting[2:]),
            (SIZE_RULES, (setting.num_sms, setting.rdma_chunk)),
        )
        for rules, knobs in questions:
            if knobs not in answers:
                answers[knobs] = first_breach(rules, target, setting)
            if breach := answers[knobs]:
                excluded[breach.reason].append(setting)
                breaches[breach] += 1
                break
        else:
            legal.append(setting)
    if not legal:
        breach = breaches.most_common(1)[0][0]
        raise InputError(
            f"{config.origin}: [deepep.search] {search_key(start.op, breach.axis)} = {show(list(axes[breach.axis]))} "
            f"leaves nothing to try: {breach.reason}."
        )
    return legal


def _config_limit(target: Target, config: Config, default: Pair) -> _Limit | None:
    limit_mb = config.deepep.search.max_buffer_mb
    if limit_mb is None or target.backend == "deepep-v2":  # no candidate changes the size of V2's buffer
        return None
    if (needed := buffer_size(target, default).total_bytes) > limit_mb * MB:
        raise InputError(
            f"{config.origin}: [deepep.search] max_buffer_mb = {limit_mb:g} is too little for DeepEP's default, which "
            f"every candidate is compared with. Raise it to {math.ceil(needed / MB)} or more."
        )
    return _Limit(int(limit_mb * MB), f"max_buffer_mb = {limit_mb:g} allows {int(limit_mb * MB):,}")


def _memory_limit(target: Target, default: Pair, free_bytes: int | None) -> _Limit | None:
    if free_bytes is None:
        return None
    if (needed := buffer_size(target, default).total_bytes) > max(free_bytes, 0):
        raise RunError(
            f"even DeepEP's default needs {needed:,} bytes, and {max(free_bytes, 0):,} are free on the fullest GPU. "
            "Tune before the model is loaded"
        )
    return _Limit(max(free_bytes, 0), f"{max(free_bytes, 0):,} are free on the fullest GPU")


def _size_classes(settings: Iterable[Setting]) -> list[Setting]:
    """One setting for each combination of the knobs that decide the buffer's size."""
    return list({(s.num_sms, s.rdma_chunk, s.num_qps): s for s in settings}.values())


def _within(
    target: Target, settings: list[Setting], default: Pair, limit: _Limit | None, excluded: dict[str, list[Setting]]
) -> list[Setting]:
    """Grow one Buffer from the default's size, smallest candidates first, while it stays within the limit."""
    if limit is None:
        return settings
    size, reasons = buffer_size(target, default), {}
    for setting in sorted(_size_classes(settings), key=lambda s: buffer_size(target, [s]).total_bytes):
        grown = size.covering(buffer_size(target, [setting]))
        if grown.total_bytes <= limit.bytes:
            size = grown
        else:
            reason = f"the Buffer would need {grown.total_bytes:,} bytes, and {limit.described}"
            reasons[setting.num_sms, setting.rdma_chunk] = reason
    kept: list[Setting] = []
    for setting in settings:
        why = reasons.get((setting.num_sms, setting.rdma_chunk))
        (excluded[why] if why else kept).append(setting)
    return kept


def _paired(settings: set[Setting], excluded: dict[str, list[Setting]]) -> dict[Op, list[Setting]]:
    """Dispatch and combine share num_sms, so an SM count needs candidates for both."""
    shared = set.intersection(*({s.num_sms for s in settings if s.op == op} for op in OPS))
    candidates: dict[Op, list[Setting]] = {op: [] for op in OPS}
    for setting in sorted(settings):
        if setting.num_sms in shared:
            candidates[setting.op].append(setting)
        else:
            excluded["the other op has no legal setting at this num_sms"].append(setting)
    return candidates


def _max_sms(target: Target, config: Config, fewest: int) -> int | None:
    search = config.deepep.search
    if search.max_sms is None:
        uncapped = search.num_sms or target.backend == "torch"
        return None if uncapped else max(target.gpu.num_sms // 2, fewest)
    if search.max_sms < fewest:
        raise InputError(
            f"{config.origin}: [deepep.search] max_sms = {search.max_sms} leaves nothing to pick: "
            f"the smallest candidate uses {fewest} SMs. Raise it, or list smaller values in num_sms."
        )
    return search.max_sms
