"""Whether settings from elsewhere may be used here. A file may be hand-written, so nothing is taken on trust."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from epautotune.config.schema import Config, DeepEP
from epautotune.errors import InputError
from epautotune.results.format import Environment, Result, load_result
from epautotune.space.settings import INT_MAX
from epautotune.space.target import NVLINK_DOMAIN, Gpu, Options, Target, Workload, check_shape, why_illegal

ANY_GPU = Gpu("", INT_MAX)
_DECISIVE = {"num_ranks": "rank count", "hidden": "hidden size"}
_MILD = {
    "num_tokens": "token count",
    "num_experts": "expert count",
    "top_k": "top_k",
    "dtype": "dtype",
    "fp8": "fp8",
    "mode": "mode",
}
_SURROUNDINGS = {"gpu": "GPU", "build": "DeepEP build", "torch": "torch", "cuda": "CUDA", "driver": "driver"}


def check_fit(result: Result, target: Target, origin: object, environment: Environment | None = None) -> list[str]:
    """Raise InputError where the winners are unsafe or meaningless. Return a warning for each milder difference."""
    if result.shared_gpu:
        raise InputError(f"{origin}: its ranks shared one GPU, so its winners mean nothing. Tune with a GPU for each.")
    misfits = _differences(result.transport, target.transport, {"name": "back end"})
    misfits += _differences(result.workload, target.workload, _DECISIVE)
    if misfits:
        raise InputError(f"{origin}: does not fit this job: {'; '.join(misfits)}. Tune again for this job.")
    for setting in result.pair:
        if reason := why_illegal(target, setting):
            remedy = "Correct it, or tune for this job" if result.imported_from else "Tune again for this job"
            raise InputError(f"{origin}: {setting} cannot run in this job: {reason}. {remedy}.")
    mild = _differences(result.workload, target.workload, _MILD)
    mild += _differences(result.environment, environment, _SURROUNDINGS)
    return [f"{origin}: {difference}, so other settings may be faster" for difference in mild]


def is_same_shape(result: Result, workload: Workload) -> bool:
    return bool(result.workload) and not _differences(result.workload, workload, _DECISIVE | _MILD)


def mildest_workload(num_ranks: int) -> Workload:
    """Stand in for a shape that is not known, so that only a setting that runs with none is refused."""
    return Workload(hidden=256, num_experts=num_ranks, top_k=1, num_tokens=1, num_ranks=num_ranks)


def known_limits(result: Result) -> list[str]:
    """Say where settings that come with no shape cannot run, whatever the model."""
    places = {"on one node": (2, 1), "on two nodes": (2 * NVLINK_DOMAIN, 2)}
    found: dict[str, list[str]] = {}
    for place, (num_ranks, num_nodes) in places.items():
        work = mildest_workload(num_ranks)
        target = Target(result.transport, "", ANY_GPU, work, num_nodes, options=result.tuned_options)
        if reason := next(filter(None, (why_illegal(target, setting) for setting in result.pair)), None):
            found.setdefault(reason, []).append(place)
    return [f"These settings cannot run {' or '.join(where)}: {reason}." for reason, where in found.items()]


def check_given(result: Result, target: Target, deepep: DeepEP, environment: Environment | None = None) -> list[str]:
    """Do what `check_fit` does for [deepep] result, which must also be for the options of the job's buffer."""
    warnings = check_fit(result, target, deepep.result, environment)
    if not (misfit := options_misfit(result, target.options, deepep.result)):
        return warnings
    if not result.options_assumed or target.transport.stated_options(deepep):
        raise InputError(f"{misfit} Or give [deepep] the result's values.")
    return [*warnings, misfit]


def other_options(result: Result, options: Mapping[str, bool]) -> Options:
    """Return those of `options` that a result was not tuned with. Settings that the user stated go with any."""
    if result.kept_baseline and result.baseline_source == "config":
        return {}
    tuned = {name: value for name, value in result.tuned_options.items() if name not in result.transport.mild_options}
    return {name: not value for name, value in tuned.items() if options.get(name, value) != value}


def options_misfit(result: Result, options: Mapping[str, bool], origin: object) -> str | None:
    if not (ours := other_options(result, options)):
        return None
    theirs = spelt({name: not value for name, value in ours.items()})
    return f"{origin}: was tuned on a buffer with {theirs}, unlike this job's. Tune again with [deepep] {spelt(ours)}."


def spelt(options: Mapping[str, bool]) -> str:
    """Write options as a config has them."""
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in options.items())


def _differences(theirs: object, ours: object, labels: dict[str, str]) -> list[str]:
    """Describe the attributes that differ. What either side leaves unstated is no difference."""
    values = ((label, getattr(theirs, name, ""), getattr(ours, name, "")) for name, label in labels.items())
    return [f"its {label} is {a}, and this job's {b}" for label, a, b in values if a != b and "" not in (a, b)]


def with_baseline(target: Target, config: Config) -> Target:
    """Give the target the baseline that the config states, if it states one."""
    deepep = config.deepep
    check_shape(target, config.origin)
    if target.baseline is None and deepep.baseline:
        try:
            result = load_result(deepep.baseline)
            check_fit(result, target, deepep.baseline)
        except InputError as error:
            raise InputError(f"{config.origin}: [deepep] baseline: {error}") from None
        target = dataclasses.replace(target, baseline=result.pair)
    elif target.baseline is None and (deepep.num_sms or target.default(deepep) != target.default()):
        default = target.default(deepep)
        target = dataclasses.replace(target, baseline=default.at(deepep.num_sms or default.num_sms))
    for setting in target.untuned(deepep):
        if reason := why_illegal(target, setting):
            raise InputError(
                f"{config.origin}: {setting} cannot run: {reason}. "
                "Change [deepep] num_sms, nvl_buffer_size or rdma_buffer_size."
            )
    return target


def load_given(path: str | os.PathLike[str]) -> Result:
    """Read a result, and refuse it if it can run nowhere. This needs neither torch nor DeepEP."""
    result = load_result(path)
    if result.overrides_framework or (result.environment and result.environment.shared_gpu):
        check_winners(result, os.fspath(path))
    return result


def load_baseline(config: Config) -> Result:
    try:
        return load_result(config.deepep.baseline or "")
    except InputError as error:
        raise InputError(f"{config.origin}: [deepep] baseline, which every node must have: {error}") from None


def check_winners(result: Result, origin: str, release: str = "", gpu: Gpu = ANY_GPU, info: Any = None) -> None:
    """Raise InputError if they cannot run. What neither the caller nor the result states is taken at its mildest.

    `info` is a patch's `BufferInfo`, whose module needs torch.
    """
    if result.transport.plain:
        raise InputError(
            f"{origin}: was tuned on the torch back end, whose settings say nothing about DeepEP. "
            'Tune again on the GPUs with [deepep] backend = "deepep".'
        )
    num_ranks, num_nodes, hidden = (info.num_ranks, info.num_nodes, info.hidden) if info else (0, 1, 0)
    options = result.tuned_options | (info.options if info else {})
    work = result.workload or mildest_workload(num_ranks or 2)
    work = dataclasses.replace(work, hidden=hidden or work.hidden, num_ranks=num_ranks or work.num_ranks)
    target = Target(result.transport, release, gpu, work, num_nodes, options=options, calls=info.calls if info else {})
    check_fit(result, target, origin)
    if misfit := options_misfit(result, options, origin):
        raise InputError(misfit)
