"""The whole config."""

from pydantic import Field

from epautotune.config.deepep import DeepEP
from epautotune.config.model import Model
from epautotune.config.table import Table
from epautotune.config.training import ActivationCheckpoint, Compile, Optimizer, Parallelism, Training


class Config(Table):
    model: Model
    training: Training = Field(default_factory=Training)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    parallelism: Parallelism = Field(default_factory=Parallelism)
    activation_checkpoint: ActivationCheckpoint = Field(default_factory=ActivationCheckpoint)
    compile: Compile = Field(default_factory=Compile)
    deepep: DeepEP = Field(default_factory=DeepEP)

    # For messages, and no keys:
    origin: str = "config"  # the file's name
    hf_remarks: tuple[str, ...] = Field(default=(), exclude=True)  # what `hf_config` says that [model] cannot hold

    def with_deepep(self, **changes: object) -> "Config":
        return self.model_copy(update={"deepep": self.deepep.model_copy(update=changes)})
