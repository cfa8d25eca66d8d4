"""The back ends' contract on real GPUs and a real DeepEP."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from epautotune.errors import InputError
from epautotune.transports.registry import choose_transport
from tests.transports.test_contract import every_case, run_contract, target_for

pytestmark = pytest.mark.gpu


def on_gpus(backend, case, chunked):
    """Returns why the installed DeepEP cannot run this back end, if it cannot."""
    try:
        _, release = choose_transport(backend, True, dist.get_world_size())
    except InputError as error:
        return str(error)
    # Enough tokens to wrap DeepEP's queues.
    shape = {"hidden": 2048, "top_k": 4, "num_tokens": 4099}
    target = target_for(backend, release, dist.get_world_size(), **shape)
    run_contract(target, case, dist.group.WORLD, torch.device("cuda", torch.cuda.current_device()), chunked)
    return None


@every_case
@pytest.mark.parametrize("chunked", [False, True])
def test_torch(gpu_ranks, chunked, case):
    if torch.cuda.device_count() == 1:
        run_contract(target_for("torch", "", 1), case, None, torch.device("cuda", 0), chunked)
    else:
        gpu_ranks.run(on_gpus, "torch", case, chunked)


@pytest.mark.skipif(not (find_spec("deep_ep") or find_spec("deep_ep_v25")), reason="needs DeepEP")
@every_case
@pytest.mark.parametrize("backend", ["deepep-v1", "deepep-v2"])
def test_deepep(gpu_ranks, backend, case):
    if backend == "deepep-v2" and torch.cuda.device_count() == 1:
        pytest.skip("DeepEP 2.x runs on NCCL, which needs a GPU for each rank")
    if missing := gpu_ranks.run(on_gpus, backend, case, True)[0]:
        pytest.skip(missing)
