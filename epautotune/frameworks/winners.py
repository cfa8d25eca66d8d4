"""Checking a result's winners before DeepEP gets them. The file may be hand-written, so nothing is taken on trust."""

import dataclasses
import os
from typing import TYPE_CHECKING

from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.results.export import caveats
from epautotune.results.fit import ANY_GPU, check_fit, mildest_workload, options_misfit, tuned_options
from epautotune.results.format import Result, load_result
from epautotune.space.target import Gpu, Target

if TYPE_CHECKING:
    from epautotune.transports.patch import BufferInfo


def load_given(path: str | os.PathLike[str]) -> Result:
    """Read a result, and refuse it if it can run nowhere. This needs neither torch nor DeepEP."""
    result = load_result(path)
    if result.overrides_framework or (result.environment and result.environment.shared_gpu):
        check_winners(result, os.fspath(path))
    return result


def warn_of_caveats(result: Result, origin: str) -> None:
    for caveat in caveats(result) if result.overrides_framework else ():
        logger.warning("%s: %s", origin, caveat)


def load_baseline(config: Config) -> Result:
    try:
        return load_result(config.deepep.baseline or "")
    except InputError as error:
        raise InputError(f"{config.origin}: [deepep] baseline, which every node must have: {error}") from None


def check_winners(
    result: Result, origin: str, release: str = "", gpu: Gpu = ANY_GPU, info: "BufferInfo | None" = None
) -> None:
    """Raise InputError if they cannot run. What neither the caller nor the result states is taken at its mildest."""
    if result.transport.plain:
        raise InputError(
            f"{origin}: was tuned on the torch back end, whose settings say nothing about DeepEP. "
            'Tune again on the GPUs with [deepep] backend = "deepep".'
        )
    num_ranks, num_nodes, hidden = (info.num_ranks, info.num_nodes, info.hidden) if info else (0, 1, 0)
    options = tuned_options(result) | (info.options if info else {})
    work = result.workload or mildest_workload(num_ranks or 2)
    work = dataclasses.replace(work, hidden=hidden or work.hidden, num_ranks=num_ranks or work.num_ranks)
    target = Target(result.transport, release, gpu, work, num_nodes, options=options, calls=info.calls if info else {})
    check_fit(result, target, origin)
    if misfit := options_misfit(result, options, origin):
        raise InputError(misfit)
