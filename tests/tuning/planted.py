"""A small job with a planted optimum, for tests on real ranks."""

import json

from tests.support.deep_ep_env import CallLog

WINNERS = {"dispatch": (32, 16), "combine": (32, 8)}  # num_sms, nvl_chunk


def config(num_ranks=2, search=(), **deepep):
    axes = {"num_sms": [32], "dispatch_nvl_chunk": [8, 16], "combine_nvl_chunk": [2, 8], "objective": "transfer"}
    if num_ranks > 8:
        axes |= {"dispatch_rdma_chunk": [16], "combine_rdma_chunk": [16]}
    return {
        "model": {"dim": 256, "num_experts": max(8, num_ranks), "top_k": 2, "n_layers": 1, "moe_inter_dim": 16},
        "training": {"local_batch_size": 1, "seq_len": 32, "steps": 2},
        "parallelism": {"expert_parallel_degree": num_ranks},
        "deepep": {"autotune": True, "backend": "deepep", "search": axes | dict(search), **deepep},
    }


def config_file(folder, *args, **kwargs):
    path = folder / "job.yaml"
    path.write_text(json.dumps(config(*args, **kwargs)))
    return path


def slow_elsewhere(folder, ms=25, faults=(), field="ms", **when):
    """Every chunk but the winners' is slow, and the default slowest."""
    slow = [
        {"event": "dispatch", "nvl_chunk": [6, 8, 24, 36]},
        {"event": "combine", "nvl_chunk": [2, 4, 9, 10]},
        {"event": ["dispatch", "combine"], "num_sms": 20},
    ]
    return CallLog(folder, [{"when": match | when, field: ms} for match in slow], faults)


def winners_of(result):
    return {op: (result[op]["num_sms"], result[op]["nvl_chunk"]) for op in WINNERS}


def failures_of(result):
    return {(t["op"], t["num_sms"], t.get("nvl_chunk")): t["status"] for t in result["trials"] if t["status"] != "ok"}


def training_calls(log):
    """The settings of each kind of call, in the process that built a Buffer last."""
    pid = log.events("buffer")[-1]["pid"]
    calls = {}
    for call in log.events("dispatch", "combine", pid=pid):
        kind = call["event"], call["cached"], call["with_topk"]
        calls.setdefault(kind, set()).add((call["num_sms"], call.get("nvl_chunk", call.get("num_qps"))))
    return calls


def in_all_four_calls(winners):
    kinds = [("dispatch", False, True), ("dispatch", True, False), ("combine", True, False), ("combine", True, True)]
    return {kind: {winners[kind[0]]} for kind in kinds}
