"""Results to apply, and what the call log must show once they are."""

import json

V1 = {
    "format": 1,
    "backend": "deepep-v1",
    "dispatch": {"num_sms": 32, "nvl_chunk": 16, "nvl_buffer": 288, "rdma_chunk": 24, "rdma_buffer": 128},
    "combine": {"num_sms": 32, "nvl_chunk": 3, "nvl_buffer": 288, "rdma_chunk": 16, "rdma_buffer": 128},
}
V2 = {
    "format": 1,
    "backend": "deepep-v2",
    "dispatch": {"num_sms": 32, "num_qps": 33},
    "combine": {"num_sms": 32, "num_qps": 7},
}
HYBRID = {
    "format": 1,
    "backend": "hybrid-ep",
    "dispatch": {"num_sms": 20, "chunk": 32},
    "combine": {"num_sms": 32, "chunk": 128},
}
# (op, cached, with weights): forward dispatch, forward combine, backward dispatch, backward combine
FOUR_CALLS = {("dispatch", False, True), ("combine", True, False), ("dispatch", True, False), ("combine", True, True)}


def changed(result, **knobs):
    return {**result, **{op: {**result[op], **knobs} for op in ("dispatch", "combine")}}


def tuned_for(result, num_ranks, hidden=256, **more):
    shape = {"hidden": hidden, "num_experts": 2 * num_ranks, "top_k": 2, "num_tokens": 8, "num_ranks": num_ranks}
    return {**result, "workload": {**shape, **more}}


def write(folder, result, name="tuned.json"):
    path = folder / name
    path.write_text(json.dumps(result))
    return path


def off_the_optimum(result):
    """List, as conditions of a scenario, each way in which a call's knob can differ from the result's."""
    return [
        {"event": op, knob: [other for other in range(4, 257, 4) if other != value]}
        for op in ("dispatch", "combine")
        for knob, value in result[op].items()
    ]


def assert_winners(calls, result, num_ranks):
    """Every call has the winners, and each of `num_ranks` processes made all four."""
    for call in calls:
        assert {knob: call[knob] for knob in result[call["event"]]} == result[call["event"]]
    kinds = {}
    for call in calls:
        kinds.setdefault(call["pid"], set()).add((call["event"], call["cached"], call["with_topk"]))
    assert list(kinds.values()) == [FOUR_CALLS] * num_ranks
