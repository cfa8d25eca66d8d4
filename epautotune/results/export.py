"""The winners in the forms that other tools read."""

from epautotune.log import logger
from epautotune.results.fit import other_options, spelt
from epautotune.results.format import Result
from epautotune.space.settings import BufferSize
from epautotune.space.target import Gpu, Target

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
