"""torchtitan with no fork.

0.2: set `custom_config_module = "epautotune.frameworks.torchtitan"` under [job], and add a [deepep] table.
0.3 and 0.4: return `with_deepep(config, autotune=True)` from the config function.
"""

from epautotune.frameworks.torchtitan.python_config import with_deepep
from epautotune.frameworks.torchtitan.table import DeepEP
from epautotune.frameworks.torchtitan.toml_config import JobConfig, watch_train_specs

__all__ = ["DeepEP", "JobConfig", "with_deepep"]

# Importing the config module is the only thing that torchtitan 0.2 does for it.
watch_train_specs()
