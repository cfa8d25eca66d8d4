"""Leaves a config for `tune` behind, when a shape cannot be tuned inside its job."""

import json

from epautotune.config.schema import Config
from epautotune.files import write_atomically
from epautotune.log import logger
from epautotune.results.cache import Cache
from epautotune.results.format import FORMAT
from epautotune.tuning.group import TuningGroup


def offer_config(config: Config, group: TuningGroup, cache: Cache) -> None:
    """Write a config with which `tune` fills this shape's cache entry, on GPUs that hold no model."""
    import tomli_w

    target, path = group.target, cache.entry_path.parents[1] / "configs" / f"{cache.entry_path.stem}.toml"
    knobs = {setting.op: target.transport.knobs_of(setting) for setting in target.untuned(config.deepep)}
    config = config.with_deepep(baseline=path.with_suffix(".json").absolute(), save_to=None)
    tables = config.model_dump(mode="json", include={"model", "deepep"}, exclude_defaults=True, exclude_none=True)
    tables["deepep"].get("search", {}).pop("budget_s", None)
    try:
        write_atomically(
            path.with_suffix(".json"), json.dumps({"format": FORMAT, "backend": target.transport.name, **knobs})
        )
        write_atomically(
            path, tomli_w.dumps(tables | {"parallelism": {"expert_parallel_degree": target.workload.num_ranks}})
        )
    except OSError as error:
        logger.warning("%s cannot be written (%s). Set [deepep] cache_dir to a writable folder", path, error.strerror)
    else:
        logger.warning("to tune apart from the job, run `epautotune tune %s` on these nodes. It fills the cache", path)
