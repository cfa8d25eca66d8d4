import json

import pytest

from epautotune.config.schema import remarks


def hf(model_type, hidden, **keys):
    return {"model_type": model_type, "hidden_size": hidden, **keys}


def routed(model_type, hidden, experts, top_k, name="n_routed_experts", **keys):
    return hf(model_type, hidden, **{name: experts}, num_experts_per_tok=top_k, **keys)


QWEN = routed("qwen3_5_moe_text", 2048, 256, 8, "num_experts", moe_intermediate_size=512, intermediate_size=6144)
QWEN["shared_expert_intermediate_size"] = 512
GROUPS = {"n_group": 8, "topk_group": 4}
FAMILIES = [
    (
        routed("deepseek_v3", 7168, 256, 8, **GROUPS, routed_scaling_factor=2.5, n_shared_experts=1),
        (7168, 256, 8),
        {"num_expert_groups": 8, "num_limited_groups": 4, "score_func": "sigmoid", "route_scale": 2.5},
    ),
    (
        routed("deepseek_v2", 2048, 64, 6, **GROUPS, topk_method="greedy", norm_topk_prob=False),
        (2048, 64, 6),
        {"num_expert_groups": None, "score_func": "softmax", "route_norm": False},
    ),
    (
        routed("deepseek_v4", 7168, 384, 6, index_topk=512, o_groups=8, scoring_func="sqrtsoftplus"),
        (7168, 384, 6),
        {"num_expert_groups": None, "score_func": "sigmoid"},
    ),
    ({"model_type": "kimi_k25", "text_config": routed("kimi_k2", 7168, 384, 8, n_group=1)}, (7168, 384, 8), {}),
    (
        hf("kimi_linear", 7168, routed_expert_hidden_size=3584, num_experts=896, num_experts_per_token=16, top_k=50),
        (3584, 896, 16),
        {},
    ),
    (routed("glm4_moe", 5120, 160, 8, n_group=1, topk_group=1), (5120, 160, 8), {"num_limited_groups": None}),
    (routed("qwen3_moe", 2048, 128, 8, "num_local_experts", norm_topk_prob=True), (2048, 128, 8), {"route_norm": True}),
    (routed("qwen3_next", 2048, 512, 10, "num_experts"), (2048, 512, 10), {}),
    (
        {"hidden_size": 1152, "vision_config": {"hidden_size": 1152}, "text_config": QWEN},
        (2048, 256, 8),
        {"moe_inter_dim": 512, "num_shared_experts": 1, "route_norm": True},
    ),
    ({"thinker_config": {"text_config": QWEN}}, (2048, 256, 8), {}),
    (
        routed("mixtral", 4096, 8, 2, "num_local_experts", intermediate_size=14336),
        (4096, 8, 2),
        {"moe_inter_dim": 14336},
    ),
    (routed("gpt_oss", 2880, 32, 4, "num_local_experts", experts_per_token=4), (2880, 32, 4), {"mlp_bias": True}),
    (
        {"text_config": routed("llama4_text", 5120, 16, 1, "num_local_experts")},
        (5120, 16, 1),
        {"score_before_experts": True, "num_shared_experts": 1},
    ),
    (
        hf("ernie4_5_vl_moe", 2560, moe_num_experts=[64, 64], moe_k=6, moe_intermediate_size=[1536, 512]),
        (2560, 64, 6),
        {"moe_inter_dim": 1536},
    ),
    (hf(None, 6144, n_routed_experts=512, moe_topk=12, num_layers=28), (6144, 512, 12), {"n_layers": 28}),
    (routed("nemotron_h", 4096, 512, 22, moe_latent_size=1024, n_groups=8), (1024, 512, 22), {}),
    (routed("nemotron_h", 2688, 128, 6, moe_latent_size=None), (2688, 128, 6), {}),
    (
        {"text_config": routed("muse_spark_text", 8192, 256, 8, moe_hidden_size=4096, moe_intermediate_size=2048)},
        (4096, 256, 8),
        {"moe_inter_dim": 2048},
    ),
    (routed("other", 2048, 64, 4, moe_hidden_size=512), (2048, 64, 4), {"moe_inter_dim": 512}),
    (
        {
            "model_type": " DBRX ",
            "d_model": 6144,
            "n_layers": 40,
            "ffn_config": {"model_type": "", "moe_num_experts": 16, "moe_top_k": 4, "top_k": 50, "ffn_hidden_size": 96},
        },
        (6144, 16, 4),
        {"n_layers": 40, "moe_inter_dim": 96, "route_norm": True},
    ),
    ({"d_model": 6144, "ffn_config": {"hidden_size": 64, "moe_num_experts": 16, "moe_top_k": 4}}, (6144, 16, 4), {}),
    (
        {"dim": 7168, "n_routed_experts": 256, "n_activated_experts": 8, "n_expert_groups": 8, "n_limited_groups": 4},
        (7168, 256, 8),
        {"num_expert_groups": 8, "num_limited_groups": 4},
    ),
    ({"dim": 4096, "top_k": 50, "moe": {"num_experts": 8, "top_k": 2}}, (4096, 8, 2), {}),
    (hf("smallthinker", 2560, moe_num_primary_experts=64, moe_num_active_primary_experts=6), (2560, 64, 6), {}),
    ({"model_type": "switch_transformers", "d_model": 768, "num_experts": 8}, (768, 8, 1), {}),
    (routed("a", 2304, 256, 8, **GROUPS, use_grouped_topk=False), (2304, 256, 8), {"num_expert_groups": None}),
]
TOML = "[model]\nhf_config = 'config.json'\n"


@pytest.fixture
def save(tmp_path):
    return lambda data, encoding="utf-8": (tmp_path / "config.json").write_text(json.dumps(data), encoding)


@pytest.mark.parametrize(("data", "shape", "more"), FAMILIES)
def test_each_family_gives_its_shape_and_routing(load, save, data, shape, more):
    save(data)
    model = load(TOML).model
    assert (model.dim, model.num_experts, model.top_k) == shape
    assert {key: getattr(model, key) for key in more} == more


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (routed("longcat_flash", 6144, 512, 12, zero_expert_num=256), ["256 of the router's 768 slots (33%)"]),
        (routed("zaya", 2048, 16, 1), ["1 of the router's 17 slots (6%)"]),
        (routed("longcat_flash", 6144, 512, 12, zero_expert_num=0), []),
    ],
)
def test_experts_that_send_nothing_get_a_remark(load, save, data, said):
    save(data)
    assert [remark.partition(" are zero-compute")[0] for remark in remarks(load(TOML))] == said


@pytest.mark.parametrize("spell", [str, float])
def test_a_folder_and_other_spellings_give_the_same_model(load, save, spell):
    save(QWEN)
    clean = load(TOML).model.model_dump(exclude={"hf_config"})
    save({key.upper(): spell(value) if isinstance(value, int) else value for key, value in QWEN.items()}, "utf-16")
    assert load(TOML.replace("config.json", ".")).model.model_dump(exclude={"hf_config"}) == clean


def test_explicit_keys_win_and_the_file_wins_over_a_flavor(load, save):
    save(QWEN | {"num_local_experts": 32})
    model = load(TOML + "name = 'deepseek_v3'\nflavor = '671B'\nnum_experts = 16\n").model
    assert (model.dim, model.num_experts, model.num_expert_groups) == (2048, 16, None)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (hf("llama", 4096), "describes a dense model"),
        (hf("gemma4_text", 5376, num_experts=None, top_k=64), "describes a dense model"),
        (hf("a", 4096, num_experts=8, top_k=50), "Set top_k under [model]"),
        (QWEN | {"num_local_experts": 32}, "num_experts = 256 and num_local_experts = 32 disagree"),
        (QWEN | {"hidden_size": True}, "[model] dim = true (from "),
        (QWEN | {"num_experts_per_tok": [8, 4]}, "8, 4"),
        ({"vision_config": {"hidden_size": 1152}}, "has no hidden_size"),
        ([1], "is not a JSON object"),
    ],
)
def test_a_file_without_a_usable_shape_is_refused(refusal, save, data, cause):
    save(data)
    message = refusal(TOML)
    assert cause in message
    assert "config.json" in message


def test_a_missing_or_cut_file_names_both_files(refusal, tmp_path):
    assert f"train.toml: [model] hf_config: {tmp_path}/config.json: cannot be read" in refusal(TOML)
    (tmp_path / "config.json").write_text('{\n"hidden_size": ')
    assert "line 2" in refusal(TOML)


def moe_block(experts, width):
    return {"block_type": "moe", "n_routed_experts": experts, "num_experts_per_tok": 9, "moe_intermediate_size": width}


BLOCKS = [{"block_type": "mamba"}, moe_block(240, 2048), moe_block(496, 2560)]


@pytest.mark.parametrize(
    "layers",
    [
        {"block_configs": BLOCKS},
        {"block_configs": [{"attention": {"num_heads": 8}, "ffn": {"moe": block}} for block in BLOCKS]},
        {"per_layer_config": {"3": BLOCKS[2]}, "num_experts": 240, "num_experts_per_tok": 9},
        {"num_experts": [0, 240, 496], "num_experts_per_tok": [0, 9, 9], "moe_intermediate_size": 2560},
    ],
)
def test_layers_that_differ_are_named_and_one_kind_can_be_picked(load, refusal, save, layers):
    save(hf("nemotron_h", 4096, moe_latent_size=1024, num_experts=512) | layers)
    for message in (refusal(TOML), refusal(TOML, "model.top_k=9")):
        assert "240" in message and "496" in message and "512" not in message.rpartition("config.json")[2]
    model = load(TOML, "model.num_experts=496").model
    assert (model.dim, model.num_experts, model.top_k, model.moe_inter_dim) == (1024, 496, 9, 2560)


def test_layers_that_agree_win_over_the_top_level(load, save):
    save(hf("nemotron_h", 4096, num_experts=512, block_configs=BLOCKS[:2] * 3))
    assert (load(TOML).model.num_experts, load(TOML).model.top_k) == (240, 9)


def full_width(text):
    return "".join(chr(ord(char) + 0xFEE0) for char in text)


def test_full_width_letters_give_the_same_model(load, save):
    data = routed("deepseek_v3", 7168, 256, 8, **GROUPS, topk_method="greedy", scoring_func="softmax")
    save(data)
    clean = load(TOML).model
    save({full_width(key): full_width(str(value)) for key, value in data.items()})
    assert load(TOML).model == clean and clean.route_norm
