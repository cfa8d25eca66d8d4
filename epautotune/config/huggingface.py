"""The [model] keys that a Hugging Face config.json gives."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from epautotune.config.syntax import parse_json
from epautotune.config.values import show
from epautotune.errors import InputError
from epautotune.files import read_text

MAX_HF_CONFIG_MB = 32  # quantised checkpoints list every layer, which takes a few MB

# Our key: the names that model families give it. The file's own `top_k` is a sampling setting, not the router's.
HF_NAMES = {
    "dim": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size"),  # a latent MoE sends the narrower width
    "num_experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
        "moe_top_k",
    ),
    "num_expert_groups": ("n_group", "num_expert_group"),
    "num_limited_groups": ("topk_group",),
    "n_layers": ("num_hidden_layers", "num_layers"),
    "vocab_size": ("vocab_size",),
    "moe_inter_dim": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    "num_shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "score_func": ("scoring_func", "moe_router_activation_func"),
    "route_norm": ("norm_topk_prob", "moe_renormalize"),
    "route_scale": ("routed_scaling_factor", "moe_router_scaling_factor"),
}
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")

# What a family's code does without its config.json saying so, by the start of `model_type`.
_BIASED_SIGMOID = {"score_func": "sigmoid", "route_norm": True, "load_balance_coeff": 1e-3}
_FAMILIES: dict[tuple[str, ...], dict[str, Any]] = {
    ("deepseek_v3", "deepseek_v4", "kimi", "glm", "nemotron_h", "minimax_m"): _BIASED_SIGMOID,
    ("mixtral", "qwen3_next", "qwen3_5", "qwen3_vl", "ernie4_5", "granitemoe"): {"route_norm": True},
    ("gpt_oss",): {"route_norm": True, "mlp_bias": True},
    ("llama4",): {"score_func": "sigmoid", "num_shared_experts": 1, "score_before_experts": True},
}


def hf_shape(path: Path, given: Collection[str]) -> dict[str, Any]:
    """Read the shape from a file or its folder. It need not settle the keys in `given`, which are set elsewhere."""
    path = path / "config.json" if _is_folder(path) else path
    data = parse_json(read_text(path, MAX_HF_CONFIG_MB), str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}: is not a JSON object. Name the model's config.json.")
    text = _text_model(data)
    found = {
        key: [(name, _plain(text[name])) for name in names if text.get(name) is not None]
        for key, names in HF_NAMES.items()
        if key not in given
    }
    _check_shape(path, found)
    model_type = str(text.get("model_type", "")).lower()
    shape = next((dict(implied) for starts, implied in _FAMILIES.items() if model_type.startswith(starts)), {})
    shape |= {key: values[0][1] for key, values in found.items() if values}

    if shape.get("num_expert_groups") in (None, 0, 1) or str(text.get("topk_method")).lower() == "greedy":
        shape.pop("num_expert_groups", None)
        shape.pop("num_limited_groups", None)
    if str(shape.get("score_func", "softmax")).strip().lower() != "softmax":
        shape["score_func"] = "sigmoid"  # the nearest of ours to any score that rates each expert on its own
    width = shape.get("moe_inter_dim")
    if isinstance(width, list) and width:  # the text experts' width, then the image experts'
        width = shape["moe_inter_dim"] = width[0]
    shared_width = _plain(next((text[name] for name in _SHARED_WIDTHS if text.get(name)), None))
    if isinstance(shared_width, int) and isinstance(width, int) and width > 0:
        shape["num_shared_experts"] = -(-shared_width // width)
    return shape


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # reading it gives the reason
        return False


def _text_model(data: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's keys. A multimodal file nests them, and may have another hidden_size on top."""
    keys = {key.strip().lower(): value for key, value in data.items()}
    nested: dict[str, Any] = next((keys[name] for name in _NESTS if isinstance(keys.get(name), dict)), {})
    inner = {key: value for key, value in _text_model(nested).items() if value is not None} if nested else {}
    return keys | inner


def _plain(value: Any) -> Any:
    """Turn a whole number, however written, into an int, and a value repeated for each layer into one."""
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]
    whole = isinstance(value, str | float) and re.fullmatch(r"\s*(\d{1,18})(\.0)?\s*", str(value))
    return int(whole[1]) if whole else value


def _check_shape(path: Path, found: dict[str, list[tuple[str, Any]]]) -> None:
    if found.get("dim") == []:
        raise InputError(f"{path}: has no hidden_size. Name the model's config.json, or set dim under [model].")
    if "num_experts" in found and all(count in (0, 1) for _, count in found["num_experts"]):
        raise InputError(
            f"{path}: describes a dense model, which has no experts to send tokens to (none of "
            f"{', '.join(HF_NAMES['num_experts'])} is above 1). Name an MoE model, or set num_experts and top_k "
            "under [model]."
        )
    if found.get("top_k") == []:
        raise InputError(f"{path}: has experts but no num_experts_per_tok. Set top_k under [model].")
    for key in ("num_experts", "top_k"):
        values = found.get(key, [])
        if any(value != values[0][1] for _, value in values):
            said = " and ".join(f"{name} = {show(value)}" for name, value in values)
            raise InputError(f"{path}: {said} disagree. Set {key} under [model].")
