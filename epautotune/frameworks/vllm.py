"""A vLLM plugin. vLLM calls `register` in each of its processes; it does nothing unless a variable is set."""

import os

from epautotune.cluster.processes import switched_off
from epautotune.frameworks.switch import serve

VARIABLE = "EPAUTOTUNE_VLLM_RESULT"
_COMM_SMS, _SET_BY_US = "VLLM_DBO_COMM_SMS", "EPAUTOTUNE_VLLM_COMM_SMS"
_OURS, _RAY_PREFIXES = "EPAUTOTUNE_", "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register() -> None:
    # vLLM gives its Ray actors only the variables that it knows, and those with these prefixes.
    prefixes = [prefix for prefix in os.environ.get(_RAY_PREFIXES, "").split(",") if prefix]
    if _OURS not in prefixes and any(name.startswith(_OURS) for name in os.environ):
        os.environ[_RAY_PREFIXES] = ",".join([*prefixes, _OURS])
    if path := os.environ.get(VARIABLE):
        os.environ[VARIABLE] = os.path.abspath(path)  # an actor has another working directory
        if not switched_off():
            _apply_given(path)
    else:
        serve()


def _apply_given(path: str) -> None:
    # Imported late, so that an installation that does not use the plugin pays nothing for it.
    from vllm import envs

    from epautotune.errors import InputError
    from epautotune.files import MB
    from epautotune.frameworks.apply import apply
    from epautotune.results.fit import buffer_needs, check_winners, warn_of_caveats
    from epautotune.results.format import load_result

    result, origin = load_result(path), f"{VARIABLE}={path}"
    if not result.overrides_framework:
        apply(path)
        return
    check_winners(result, origin)
    if size := buffer_needs(result):
        # vLLM allocates this much for NVLink, and as much again for RDMA.
        have_mb = getattr(envs, "VLLM_DEEPEP_BUFFER_SIZE_MB", 1024)
        needed_mb = -(-max(size.nvl_bytes, size.rdma_bytes) // MB)
        if needed_mb > have_mb:
            raise InputError(
                f"{origin}: the winners need a buffer of {needed_mb} MB, and vLLM's has {have_mb}. "
                f"Set VLLM_DEEPEP_BUFFER_SIZE_MB={needed_mb}, or tune with a lower [deepep.search] max_sms."
            )
    applied = apply(path, warn_unused=False)  # the API server and the engine core never dispatch
    warn_of_caveats(result, origin)
    # Dual-batch overlap takes this many SMs from the GEMMs, and must leave as many as the winners use.
    if _COMM_SMS not in os.environ:
        os.environ[_COMM_SMS] = os.environ[_SET_BY_US] = str(result.pair.num_sms)
    if _SET_BY_US in os.environ:  # maybe in a parent. vLLM reads it after it has built its buffer
        applied.on_refusal(lambda: os.environ.pop(_COMM_SMS, None))
