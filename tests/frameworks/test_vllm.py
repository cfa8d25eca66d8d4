import json
import os
import subprocess
import sys
import types
from importlib.metadata import entry_points
from unittest import mock

import pytest
import tomli_w
import torch.distributed as dist

import epautotune
from epautotune.errors import InputError
from epautotune.frameworks import sglang, vllm
from epautotune.frameworks.switch import SERVE_VARIABLE
from epautotune.frameworks.vllm import VARIABLE
from epautotune.reports.result import describe_result
from epautotune.results.format import Result
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.frameworks.scenes import on_rank, play
from tests.frameworks.winners import V1, V2, assert_winners, changed, tuned_for, write
from tests.support.deep_ep_env import CallLog


def load_plugin(path, size_mb=1024):
    """As vLLM does in each of its processes. Returns the SMs that dual-batch overlap would take from the GEMMs."""
    sys.modules["vllm"] = types.SimpleNamespace(envs=types.SimpleNamespace(VLLM_DEEPEP_BUFFER_SIZE_MB=size_mb))
    try:
        with mock.patch.dict(os.environ, {VARIABLE: str(path)}):
            entry_points(group="vllm.general_plugins")["epautotune"].load()()
            return int(os.environ.get("VLLM_DBO_COMM_SMS", 20))
    finally:
        del sys.modules["vllm"]


def high_throughput_worker(path):
    """vLLM's manager: a Buffer of fixed size with queue pairs for 20 SMs, and a cap of 20 on `set_num_sms`."""
    import deep_ep

    comm_sms, internode = load_plugin(path), dist.get_world_size() > 8
    assert comm_sms == 32
    buffer = deep_ep.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=2**30,
        num_rdma_bytes=2**30 if internode else 0,
        low_latency_mode=False,
        num_qps_per_rank=10 if internode else 1,
        explicitly_destroy=True,
    )
    deep_ep.Buffer.set_num_sms(min(comm_sms, 20))
    glue.V1(deep_ep.Buffer.get_dispatch_config(dist.get_world_size()), buffer=buffer).step()
    buffer.destroy()


@pytest.mark.parametrize("size", [2, pytest.param(16, marks=pytest.mark.ranks16)])
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_high_throughput_calls_use_the_winners(ranks, tmp_path, size, mode):
    played = play(ranks(size), tmp_path, high_throughput_worker, write(tmp_path, tuned_for(V1, size, mode=mode)))
    assert_winners(played.calls, V1, size)
    assert {buffer["nvl_bytes"] for buffer in played.log.events("buffer")} == {2**30}
    assert played.said("tuned for training") == (size if mode == "training" else 0)


def v2_worker(path):
    assert load_plugin(path) == 32
    glue.V2(prefer_overlap_with_compute=False, allow_multiple_reduction=False).step()


def test_v2_calls_use_the_winners(ranks, tmp_path):
    assert_winners(play(ranks(2), tmp_path, v2_worker, write(tmp_path, V2), release="2.1").calls, V2, 2)


def test_a_process_that_never_dispatches_stays_quiet(ranks, tmp_path):
    assert play(ranks(2), tmp_path, load_plugin, write(tmp_path, V1)).lines == []


def test_winners_that_overflow_the_buffer_are_refused_with_the_size_to_set(tmp_path):
    with fresh_deep_ep():
        import deep_ep

        needed_mb = deep_ep.Config(*V1["dispatch"].values()).get_nvl_buffer_size_hint(2 * 7168, 8) // 2**20 + 1
        with pytest.raises(InputError, match=f"Set VLLM_DEEPEP_BUFFER_SIZE_MB={needed_mb},"):
            load_plugin(write(tmp_path, tuned_for(V1, 8, hidden=7168)), needed_mb - 1)


def reserves_after_building(path, own, expected):
    """The API server loads the plugin, and then a worker that has inherited its variables."""
    envs = types.SimpleNamespace(envs=types.SimpleNamespace())
    with mock.patch.dict(os.environ, {VARIABLE: str(path), **own}), mock.patch.dict(sys.modules, vllm=envs):
        for _ in range(2):
            epautotune.shutdown()
            vllm.register()
        glue.V1().get_buffer()
        assert os.environ.get("VLLM_DBO_COMM_SMS") == expected


@pytest.mark.parametrize(
    ("result", "release", "own", "expected"),
    [(V1, "1", {}, "32"), (V2, "2.1", {}, None), (V2, "2.1", {"VLLM_DBO_COMM_SMS": "12"}, "12")],
)
def test_sms_are_reserved_only_for_winners_that_the_buffer_takes(ranks, tmp_path, result, release, own, expected):
    play(ranks(2), tmp_path, reserves_after_building, write(tmp_path, result), own, expected, release=release)


def test_ray_actors_get_our_variables_and_resume_from_them():
    prefixes = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    with fresh_deep_ep(env={SERVE_VARIABLE: "1", prefixes: "MINE_"}):
        vllm.register()
        vllm.register()
        assert os.environ[prefixes] == "MINE_,EPAUTOTUNE_"
        switch = os.environ["EPAUTOTUNE_SWITCH"]
        epautotune.shutdown()
    with fresh_deep_ep(env={SERVE_VARIABLE: "on/the/head/node.toml", "EPAUTOTUNE_SWITCH": switch}):
        vllm.register()
        import deep_ep

        patched = hasattr(deep_ep.Buffer.dispatch, "__wrapped__")
        epautotune.shutdown()
    assert patched and json.loads(switch)["deepep"]["mode"] == "inference"


@pytest.mark.parametrize(("num_sms", "starves"), [(64, False), (128, True)])
def test_an_inference_result_has_hints_for_servers(ranks, tmp_path, num_sms, starves):
    result = tuned_for(changed(V1, num_sms=num_sms), 2, mode="inference")
    report = describe_result(Result.model_validate(result), "my result.json")
    assert list(report.paste)[:3] == ["For vLLM", "For SGLang", "Or as SGLang's --deepep-config"]
    assert report.paste["For vLLM"].startswith(f"{VARIABLE}='my result.json' ")
    assert any("two-batch overlap" in warning for warning in report.warnings) == starves
    assert play(ranks(2), tmp_path, load_plugin, write(tmp_path, result)).said("two-batch overlap") == 2 * starves


def test_without_the_variable_it_imports_nothing():
    code = "import sys; from epautotune.frameworks import sglang, vllm; vllm.register(); sglang.register()"
    env = {name: value for name, value in os.environ.items() if name != VARIABLE}
    modules = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*sys.modules)"], env=env, text=True, timeout=60
    ).split()
    assert not {"torch", "deep_ep", "vllm", "pydantic"} & set(modules)


CALLER = """
class Runner:
    def forward(self, framework):
        framework.forward()
"""


def server(plugin, config, options):
    """Has the names that vLLM 0.36 and SGLang 1.0 have. Its warm-up is short, and its clients' calls are long."""
    bag = types.SimpleNamespace
    overlap, module = options.get("overlap", False), {"__name__": f"{plugin}.runner"}
    exec(CALLER, module)
    runner = module["Runner"]()
    runner.shared_experts = options.get("shared")
    runner.vllm_config = bag(parallel_config=bag(use_ubatching=overlap))
    context = bag(
        get_schedule=lambda: bag(chunked_prefill_size=64),
        get_parallel=lambda: bag(attn_tp_size=2),
        get_device=lambda: bag(watchdog_timeout=options.get("watchdog_s", 300)),
        get_serving=lambda: bag(skip_server_warmup=options.get("cold", False)),
    )
    modules = {
        "vllm.envs": bag(VLLM_ENGINE_READY_TIMEOUT_S=10**6),
        "sglang.srt.runtime_context": context,
        "sglang.srt.layers.moe.utils": bag(is_tbo_enabled=lambda: overlap, is_sbo_enabled=lambda: False),
    }
    os.environ[SERVE_VARIABLE] = config
    {"vllm": vllm, "sglang": sglang}[plugin].register()
    sys.modules.update({} if options.get("unknown") else modules)
    try:
        framework = glue.V1(tokens=256 if plugin == "vllm" else 2)
        for _ in range(6):
            runner.forward(framework)
            framework.tokens = 200
        if sms := options.get("lowered_to"):
            framework.Buffer.set_num_sms(sms)
            runner.forward(framework)
    finally:
        for name in modules:
            sys.modules.pop(name, None)


def serve(ranks, folder, plugin, options, **search):
    """Return the SMs that serve, the sizes that workers timed, and the log."""
    search |= {"num_sms": [20, 128], "max_sms": 128, "dispatch_nvl_chunk": [6], "combine_nvl_chunk": [4]}
    config = {"cache_dir": str(folder), "autotune_warmup": 1, "autotune_repeat": 3, "search": search}
    (folder / "serve.toml").write_text(tomli_w.dumps({"deepep": config}))
    log = CallLog(folder, [{"when": {"event": ["dispatch", "combine"], "num_sms": 20}, "ms": 50}])
    lines, _ = ranks(2).run(
        on_rank, __name__, "server", (plugin, str(folder / "serve.toml"), options), "1", log.env, {}
    )
    calls = log.events("dispatch", rank=0)
    timed = {call["tokens"] for call in calls if call["pid"] != calls[-1]["pid"]}
    return calls[-1]["num_sms"], timed, "\n".join(lines)


@pytest.mark.parametrize(("plugin", "tokens"), [("vllm", 256), ("sglang", 32)])
def test_a_server_tunes_once_for_its_prefill_and_takes_more_sms_only_if_nothing_overlaps(
    ranks, tmp_path, plugin, tokens
):
    num_sms, timed, said = serve(ranks, tmp_path, plugin, {})
    assert (num_sms, max(timed), said.count("source="), "leave the GEMMs" in said) == (128, tokens, 1, False)
    for options in [{"overlap": True}, {"shared": "experts"}] + [{"unknown": True}] * (plugin == "vllm"):
        assert serve(ranks, tmp_path, plugin, options)[:2] == (20, set())
    assert serve(ranks, tmp_path, plugin, {"lowered_to": 12})[0] == 12
    num_sms, timed, said = serve(ranks, tmp_path, plugin, {"overlap": True}, objective="transfer")
    assert (num_sms, timed, "128 SMs leave the GEMMs" in said) == (128, set(), True)


@pytest.mark.parametrize("options", [{"cold": True}, {"unknown": True}, {"watchdog_s": 0.02}])
def test_a_server_that_has_no_time_before_its_clients_is_not_tuned(ranks, tmp_path, options):
    assert serve(ranks, tmp_path, "sglang", options)[:2] == (20, set())
