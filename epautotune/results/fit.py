"""Whether a result's settings fit another job, and what to know when taking them there.

A file may be hand-written, so nothing is taken on trust.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from epautotune.config.schema import Config, DeepEP
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.results.format import Environment, Result, load_result
from epautotune.space.settings import INT_MAX, BufferSize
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


FORMS = ("sglang", "megatron", "python")
_B200_SMS = 148


def options_text(result: Result) -> str:
    """Name the options of the buffer that the result was tuned on, where they are not the defaults."""
    return spelt(result.transport.unusual_options(result.tuned_options))


def unlike_server(result: Result, name: str) -> list[str]:
    """Warn that a server, unless it is told otherwise, builds another buffer than the result was tuned on."""
    return [
        f"by default {server} builds its buffer with {spelt(other)}, unlike this result's. Set that in [deepep] and "
        "tune again"
        for server, options in result.transport.server_options.items()
        if server.lower() == name.lower() and (other := other_options(result, options))
    ]


def buffer_needs(result: Result) -> BufferSize | None:
    """Return the buffer's size, where it depends on the winners and the result states its workload."""
    if result.transport.fixed_bytes or result.workload is None:
        return None
    return Target(result.transport, "", Gpu("", 0), result.workload).size(result.pair)


def scope(result: Result) -> str:
    """Say what the winners were tuned for, since the exported form has no place to say so."""
    work = result.workload
    if work is None:
        return "the result does not say which rank count, tokens and hidden size it is for"
    text = f"tuned for {work.num_ranks} ranks, {work.num_tokens} tokens a rank and hidden size {work.hidden}"
    if options := options_text(result):
        text += f", with {options}"
    if size := buffer_needs(result):
        return f"{text}; the Buffer needs {size.nvl_bytes} NVL bytes and {size.rdma_bytes} RDMA bytes"
    return f"{text}; the buffer's bytes do not depend on the winners"


def caveats(result: Result) -> list[str]:
    """Say what someone who takes the winners elsewhere should know."""
    training = (
        'tuned for training, so the backward calls counted too. For serving, tune with [deepep] mode = "inference"'
    )
    untried = "this is the transfer pick, as the finalists are not yet compared in steps. A job's log names its choice"
    lines = [untried] * bool(result.finalists and not result.steps)
    return lines + [training] * bool(result.workload and result.workload.mode == "training") + starved_gemms(result)


def starved_gemms(result: Result) -> list[str]:
    """Warn of winners that take most of the GPU. Where the result names none, it is taken for a B200."""
    total, num_sms = (result.environment and result.environment.gpu_sms) or _B200_SMS, result.pair.num_sms
    if result.transport.plain or not result.overrides_framework or 2 * num_sms <= total:
        return []
    return [
        f"{num_sms} SMs leave the GEMMs {max(total - num_sms, 0)} of {total} under two-batch overlap. If the server "
        'uses it, tune with [deepep.search] objective = "overlap" or a lower max_sms'
    ]


def warn_of_caveats(result: Result, origin: str) -> None:
    for caveat in caveats(result) if result.overrides_framework else ():
        logger.warning("%s: %s", origin, caveat)
