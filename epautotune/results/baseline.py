"""The baseline: what the job would run without tuning, and what every gain is measured against."""

import dataclasses

from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.results.fit import check_fit
from epautotune.results.format import load_result
from epautotune.space.rules import check_shape, why_illegal
from epautotune.space.target import Target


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
