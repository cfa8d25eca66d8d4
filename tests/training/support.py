import json

from epautotune.config.load import load_config
from tests.moe.support import SHAPE

MODEL = SHAPE | {"num_shared_experts": 1, "score_func": "sigmoid", "route_norm": True, "load_balance_coeff": 1e-3}


def config_of(backend, **tables):
    base = {
        "model": MODEL,
        "training": {"local_batch_size": 2, "seq_len": 16, "steps": 15},
        "deepep": {"backend": backend},
    }
    return load_config({name: base.get(name, {}) | tables.get(name, {}) for name in base | tables})


def tuned_result(folder):
    """A V1 result whose every knob differs from the default's."""
    queues = {"num_sms": 8, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}
    winners = {"dispatch": queues | {"nvl_chunk": 7}, "combine": queues | {"nvl_chunk": 3}}
    path = folder / "tuned.json"
    path.write_text(json.dumps({"format": 1, "backend": "deepep-v1", **winners}))
    return str(path)
