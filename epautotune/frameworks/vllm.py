"""A vLLM plugin. vLLM calls `register` in each of its processes; it does nothing unless the variable is set."""

import os

VARIABLE = "EPAUTOTUNE_VLLM_RESULT"


def register() -> None:
    path = os.environ.get(VARIABLE)
    if not path:
        return
    # Imported late, so that an installation that does not use the plugin pays nothing for it.
    from epautotune.frameworks.switch import switched_off

    if switched_off():
        return
    from vllm import envs

    from epautotune.errors import InputError
    from epautotune.files import MB
    from epautotune.frameworks.apply import apply
    from epautotune.frameworks.winners import check_winners
    from epautotune.log import ensure_visible, logger
    from epautotune.results.export import buffer_needs, caveats
    from epautotune.results.format import load_result

    ensure_visible()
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
    for caveat in caveats(result):
        logger.warning("%s: %s", origin, caveat)
    # Dual-batch overlap takes this many SMs from the GEMMs, and must leave as many as the winners use.
    os.environ.setdefault("VLLM_DBO_COMM_SMS", str(result.pair.num_sms))
    apply(path, warn_unused=False)  # the API server and the engine core never dispatch
