"""The winners in the forms that other tools read."""

import json

from epautotune.errors import InputError
from epautotune.results.format import Result
from epautotune.space.defaults import V1_QPS
from epautotune.space.settings import Setting
from epautotune.space.sizes import BufferSize, buffer_size, v2_qps
from epautotune.space.target import NVLINK_DOMAIN, Gpu, Target


def _config_keywords(setting: Setting) -> dict[str, int]:
    """The keywords of `deep_ep.Config`."""
    return {
        "num_sms": setting.num_sms,
        "num_max_nvl_chunked_send_tokens": setting.nvl_chunk,
        "num_max_nvl_chunked_recv_tokens": setting.nvl_buffer,
        "num_max_rdma_chunked_send_tokens": setting.rdma_chunk,
        "num_max_rdma_chunked_recv_tokens": setting.rdma_buffer,
    }


def to_sglang(result: Result) -> str:
    """The value of SGLang's --deepep-config."""
    if result.backend != "deepep-v1":
        raise InputError(
            "SGLang's --deepep-config is for DeepEP V1, and this result is for DeepEP 2.x. "
            f"Set SGLANG_DEEPEP_V2_NUM_SMS={result.pair.num_sms} in SGLang's environment instead."
        )
    return json.dumps({f"normal_{setting.op}": _config_keywords(setting) for setting in result.pair}, indent=2)


def to_python(result: Result) -> str:
    """Lines for code that calls DeepEP itself."""
    if result.backend == "deepep-v2":
        lines = [
            f"{op}_arguments = dict(num_sms={num_sms}, num_qps={num_qps})  # buffer.{op}(..., **{op}_arguments)"
            for op, num_sms, *_, num_qps in result.pair
        ]
        if allocated := v2_qps(result.pair):
            lines.append(f"num_allocated_qps = {allocated}  # for the buffer, which may get too few by itself")
        return "\n".join(lines)
    lines = ["import deep_ep", ""]
    for setting in result.pair:
        keywords = [f"    {name}={value}," for name, value in _config_keywords(setting).items()]
        lines += [f"{setting.op}_config = deep_ep.Config(", *keywords, ")"]
    lines.append("# Pass them as config= in all four calls, and size deep_ep.Buffer from their hints.")
    if result.workload is None or result.workload.num_ranks > NVLINK_DOMAIN:
        num_qps = max(result.pair.num_sms, V1_QPS)
        lines.append(f"num_qps_per_rank = {num_qps}  # for deep_ep.Buffer: across nodes, fewer than num_sms is a trap")
    return "\n".join(lines)


FORMS = {"sglang": to_sglang, "python": to_python}


def buffer_needs(result: Result) -> BufferSize | None:
    """None for DeepEP 2.x, whose size does not depend on the winners, and where the result states no workload."""
    if result.backend != "deepep-v1" or result.workload is None:
        return None
    return buffer_size(Target(result.backend, "", Gpu("", 0), result.workload), result.pair)


def scope(result: Result) -> str:
    """What the winners were tuned for, since the exported form has no place to say so."""
    work = result.workload
    if work is None:
        return "the result does not say which rank count, tokens and hidden size it is for"
    text = f"tuned for {work.num_ranks} ranks, {work.num_tokens} tokens a rank and hidden size {work.hidden}"
    if size := buffer_needs(result):
        return f"{text}; the Buffer needs {size.nvl_bytes} NVL bytes and {size.rdma_bytes} RDMA bytes"
    return f"{text}; the buffer's bytes do not depend on the winners"


def caveats(result: Result) -> list[str]:
    """What someone who serves with the winners should know."""
    if result.workload is None or result.workload.mode != "training":
        return []
    return ['tuned for training, so the backward calls counted too. For serving, tune with [deepep] mode = "inference"']
