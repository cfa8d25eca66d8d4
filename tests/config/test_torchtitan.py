import pytest

from epautotune.config.load import load_config
from epautotune.config.schema import target_of, token_capacity
from epautotune.space.target import Gpu
from epautotune.transports.registry import transport_named

JOB = """
[job]
dump_folder = "./outputs"
[model]
name = "deepseek_v3"
flavor = "671B"
hf_assets_path = "./assets"
converters = ["float8"]
[optimizer]
name = "AdamW"
eps = 1e-8
[lr_scheduler]
warmup_steps = 200
[training]
local_batch_size = 4
seq_len = 4096
dataset = "c4"
global_batch_size = 512
[training.dataloader]
num_workers = 2
[validation]
seq_len = 128
[parallelism]
expert_parallel_degree = 8
expert_parallel_comm_backend = "deepep"
pipeline_parallel_schedule = "1F1B"
[checkpoint]
enable = false
[activation_checkpoint]
mode = "memory_budget"
selective_ac_option = "op"
[compile]
components = ["loss"]
[quantize.linear.float8]
filter_fqns = ["output"]
[deepep]
autotune = true
num_sms = 24
nvl_buffer_size = 256
sync_comm_stream = false
fused_weighted_scatter_add = false
fused_silu_gate_prob = true
"""


def workload_of(config, num_ranks, backend):
    return target_of(config, transport_named(backend), "", Gpu("H100", 132), num_ranks).workload


def test_a_torchtitan_job_loads_as_it_is(load, caplog):
    config = load(JOB)
    model = config.model
    assert (model.num_expert_groups, model.num_limited_groups, model.score_func) == (8, 4, "sigmoid")
    assert (model.moe_inter_dim, model.num_shared_experts, model.route_scale, model.n_layers) == (2048, 1, 2.5, 61)
    assert (config.deepep.autotune, config.deepep.num_sms, config.activation_checkpoint.mode) == (True, 24, "selective")
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "flavor", "shape"),
    [
        ("deepseek_v3", "debugmodel_flex_attn", (256, 8, 3)),
        ("deepseek_v3", "16B", (2048, 64, 6)),
        ("simple_fsdp.deepseek_v3", "236B", (5120, 160, 6)),
        ("DeepSeek-V3", "671b", (7168, 256, 8)),
        ("qwen3", "debugmodel_moe_deepep", (256, 64, 8)),
        ("qwen3", "30B-A3B-deepep", (2048, 128, 8)),
        ("qwen3", "235B-A22B", (4096, 128, 8)),
        ("llama4", "debugmodel", (256, 8, 1)),
        ("llama4", "17bx16e_irope", (5120, 16, 1)),
        ("llama4", "17bx128e", (5120, 128, 1)),
        ("gpt_oss", "debugmodel", (256, 8, 4)),
        ("gpt_oss", "20b", (2880, 32, 4)),
        ("gpt_oss", "120b", (2880, 128, 4)),
    ],
)
def test_a_flavor_gives_the_shape_and_torchtitans_batch(name, flavor, shape):
    work = workload_of(load_config({"model": {"name": name, "flavor": flavor}}), 8, "deepep-v1")
    assert (work.hidden, work.num_experts, work.top_k, work.num_tokens) == (*shape, 8 * 2048)


def test_explicit_keys_win_over_the_flavor(load, refusal):
    model = load(JOB, "model.dim=512", "model.num_expert_groups=1", "model.load_balance_coeff=null").model
    assert (model.dim, model.top_k, model.num_limited_groups, model.load_balance_coeff) == (512, 8, None, None)
    assert "num_expert_groups is from flavor 671B" in refusal(JOB, "model.num_experts=12")


def test_an_unknown_flavor_needs_the_shape(load, refusal):
    assert "Use one of debugmodel, 16B, 236B, 671B, or give the shape" in refusal(JOB, "model.flavor=kimi_k2")
    assert "flavor is missing" in refusal(JOB, "model.flavor=")
    assert "is not a known torchtitan MoE model" in refusal(JOB, "model.name=mine")
    model = load(JOB, "model.flavor=kimi_k2", "model.dim=7168", "model.num_experts=384", "model.top_k=8").model
    assert (model.num_experts, model.num_expert_groups) == (384, None)


@pytest.mark.parametrize(("name", "flavor"), [("llama3", "8B"), ("qwen3", "0.6B"), ("qwen3", "debugmodel")])
def test_a_dense_flavor_is_refused(refusal, name, flavor):
    assert "is a dense model" in refusal(JOB, f"model.name={name}", f"model.flavor={flavor}")


@pytest.mark.parametrize(
    ("degrees", "tokens"),
    [
        ({}, 16384),
        ({"context": 2}, 8192),
        ({"tensor": 4}, 16384),
        ({"tensor": 4, "expert_tensor": 4}, 16384),
        ({"pipeline": 2}, 8192),
        ({"pipeline": 2, "context": 2, "tensor": 2}, 4096),
    ],
)
def test_parallelism_changes_the_tokens_of_a_call(load, degrees, tokens):
    overrides = [f"parallelism.{kind}_parallel_degree={degree}" for kind, degree in degrees.items()]
    config = load(JOB, "parallelism.pipeline_parallel_microbatch_size=2", *overrides)
    assert workload_of(config, 8, "deepep-v1").num_tokens == token_capacity(config) == tokens


@pytest.mark.parametrize(
    ("more", "tokens", "capacity"),
    [
        ({}, 1024, 1024),
        ({"expert_tensor_parallel_degree": 4}, 1024, 4096),
        ({"expert_parallel_comm_backend": "deepep"}, 4096, 4096),
    ],
)
def test_tensor_parallelism_divides_the_tokens_outside_torchtitan(more, tokens, capacity):
    model, parallelism = {"dim": 256, "num_experts": 8, "top_k": 2}, {"tensor_parallel_degree": 4, **more}
    config = load_config({"model": model, "parallelism": parallelism})
    assert (workload_of(config, 8, "deepep-v1").num_tokens, token_capacity(config)) == (tokens, capacity)


def test_num_tokens_changes_what_is_tuned_but_not_what_must_fit(load):
    config = load(JOB, "deepep.num_tokens=128")
    assert (workload_of(config, 8, "torch").num_tokens, token_capacity(config)) == (128, 16384)
    alone = load_config({"model": {"dim": 256, "num_experts": 8, "top_k": 2}, "deepep": {"num_tokens": 128}})
    assert token_capacity(alone) == 128


@pytest.mark.parametrize(
    ("named", "stated", "backend"),
    [
        ("hybridep", "", "hybrid-ep"),
        ("Hybrid_EP", "auto", "hybrid-ep"),
        ("hybridep", "torch", "torch"),
        ("deepep_v2", "", "deepep-v2"),
        ("deepep", "", "auto"),
        ("standard", "", "auto"),
    ],
)
def test_the_back_end_that_torchtitans_key_names_is_the_default(load, named, stated, backend):
    config = load(JOB.replace('"deepep"', f'"{named}"'), f"deepep.backend={stated}")
    assert config.deepep.backend == backend
