"""Applying a transport's rules: settings and shapes that would raise, trap or hang, each with a readable reason."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from epautotune.errors import InputError
from epautotune.space.settings import Setting
from epautotune.space.target import FP8_BLOCK, Target

INT_MAX = 2**31 - 1
MAX_TOKENS = 2**20
_MAX_GROUP_TOKENS = 2**27  # as many as the checks can tell apart
_MAX_EXPERTS = 8192


class Rule(NamedTuple):
    axis: str  # the knob to change
    holds: Callable[[Target, Setting], bool]
    reason: Callable[[Target, Setting], str]
    applies: Callable[[Target, Setting], bool] = lambda target, setting: True


# By the swept knobs that they read, so that a large grid asks each question once. Each may assume the earlier ones.
Rules = Mapping[tuple[str, ...], Sequence[Rule]]

TWO_SMS = Rule("num_sms", lambda t, s: s.num_sms >= 2, lambda t, s: "num_sms must be 2 or more")
EVEN_SMS = Rule("num_sms", lambda t, s: s.num_sms % 2 == 0, lambda t, s: "num_sms must be even, as SMs work in pairs")
GPU_SMS = Rule("num_sms", lambda t, s: s.num_sms <= t.gpu.num_sms, lambda t, s: f"the GPU has {t.gpu.num_sms} SMs")


class Breach(NamedTuple):
    axis: str
    reason: str


def first_breach(rules: Iterable[Rule], target: Target, setting: Setting) -> Breach | None:
    for rule in rules:
        if rule.applies(target, setting) and not rule.holds(target, setting):
            return Breach(rule.axis, rule.reason(target, setting))
    return None


def why_illegal(target: Target, setting: Setting) -> str | None:
    breach = first_breach((rule for rules in target.transport.rules.values() for rule in rules), target, setting)
    return breach.reason if breach else None


def check_shape(target: Target, origin: str = "config") -> None:
    """Refuse a shape that the transport cannot run with any setting."""
    for problems in (_shape_problems, target.transport.shape_problems):
        for problem in problems(target):
            raise InputError(f"{origin}: {problem}.")


def _shape_problems(target: Target) -> Iterator[str]:
    work = target.workload
    for name, value, limit in (
        ("tokens in a call", work.num_tokens, MAX_TOKENS),
        ("tokens in a call of the whole group", work.num_tokens * work.num_ranks, _MAX_GROUP_TOKENS),
        ("experts", work.num_experts, _MAX_EXPERTS),
    ):
        if value > limit:
            yield f"{value:,} {name} are more than the limit of {limit:,}. Check [model], [training] and num_tokens"
    if work.num_experts % work.num_ranks:
        yield (
            f"{work.num_experts} experts cannot be shared evenly between {work.num_ranks} ranks. "
            "Set [parallelism] expert_parallel_degree to a divisor of num_experts"
        )
    if work.fp8 and work.hidden % FP8_BLOCK:
        yield f"FP8 dispatch needs a hidden size that is a multiple of {FP8_BLOCK}, not {work.hidden}. Set fp8 = false"
