"""Each of the simulated device's checks can fail, and lets the right use pass."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.cudasim.device import launch, wait_for
from tests.cudasim.environment import SimRanks, contexts_made, sim_env

pytestmark = pytest.mark.cudasim


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    rank = SimRanks(1, sim_env("v1", context_log=tmp_path_factory.mktemp("device") / "contexts.jsonl"))
    yield rank
    rank.stop()


def mix_devices():
    x = torch.ones(2, device="cuda")
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="on the same device"):
            x + other
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2)[x.long()]
    assert (x[torch.tensor([0])] * torch.tensor(3)).tolist() == [3]


def mix_generators():
    with torch.device("cuda"):
        for factory in (torch.randn, torch.randperm):
            assert factory(2, generator=torch.Generator("cuda")).is_cuda
            with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
                factory(2, generator=torch.Generator())
        with pytest.raises(TypeError, match="to numpy"):
            torch.tensor([1]).numpy()


def reduce_a_cpu_tensor():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1, device="cuda"))
    gloo = dist.new_group(backend="gloo")
    for device in ("cpu", "cuda"):
        dist.all_reduce(torch.ones(1, device=device), group=gloo)
    assert (dist.get_backend_config(), dist.get_backend_config(gloo)) == ("cuda:nccl", "cpu:gloo,cuda:gloo")


def race_with_deep_ep():
    sent, received = torch.ones(2, device="cuda"), torch.ones(2, device="cuda")
    position = launch([sent], [received, None])
    assert sent.sum() == 2
    uses = (sent.zero_, received[:1].sum, received.tolist, lambda: dist.all_reduce(received))
    for use in uses:
        with pytest.raises(RuntimeError, match="stream race"):
            use()
    wait_for(position)
    for use in uses:
        use()


def read_the_clock_early():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(1000)
    start.record()
    end.record()
    assert not start.query()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


def wait_in_a_capture():
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()
    with torch.cuda.graph(graph):
        y = 2 * x + 1
    x.fill_(3)
    assert y.item() != 7
    graph.replay()
    assert y.item() == 7


@pytest.mark.parametrize(
    "mistake",
    [mix_devices, mix_generators, reduce_a_cpu_tensor, race_with_deep_ep, read_the_clock_early, wait_in_a_capture],
)
def test_the_device_refuses(gpu, mistake):
    gpu.run(mistake)


def go_on_after_a_trap():
    x = torch.zeros(1, device="cuda")
    for use in (lambda: torch._assert_async(x), x.sum, torch.cuda.synchronize):
        with pytest.raises(RuntimeError, match="device-side assert"):
            use()


def test_a_trap_takes_the_device_from_its_process_for_good(gpu):
    gpu.run(go_on_after_a_trap)
    gpu.stop()


def touch_other_gpus():
    torch.cuda.get_device_properties(4)
    torch.cuda.mem_get_info(5)
    torch.empty(1, device="cuda:6")
    return os.getpid()


def test_contexts_are_logged_with_their_makers(gpu):
    [pid] = gpu.run(touch_other_gpus)
    made = [context for context in contexts_made(gpu.env["CUDASIM_CONTEXT_LOG"]) if context["gpu"] >= 4]
    assert [(context["pid"], context["gpu"]) for context in made] == [(pid, 5), (pid, 6)]
    assert "touch_other_gpus" in "".join(made[0]["stack"])
