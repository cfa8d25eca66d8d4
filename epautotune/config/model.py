"""The [model] table. Loading fills it from `hf_config` or from torchtitan's name and flavor."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from epautotune.config.table import Amount, Count, Table


class Model(Table):
    dim: Count
    num_experts: Count
    top_k: Count
    num_expert_groups: Count | None = None
    num_limited_groups: Count | None = None

    name: str | None = None
    flavor: str | None = None
    hf_config: Path | None = None

    n_layers: Count = 2
    n_heads: Count | None = None
    vocab_size: Count = 256
    moe_inter_dim: Count | None = None
    num_shared_experts: Annotated[int, Field(ge=0, lt=2**31)] = 0
    score_func: Literal["softmax", "sigmoid"] = "softmax"
    route_norm: bool = False
    route_scale: Amount = 1.0
    score_before_experts: bool = False
    load_balance_coeff: Amount | None = None
    mlp_bias: bool = False

    @property
    def expert_width(self) -> int:
        return self.moe_inter_dim or self.dim
