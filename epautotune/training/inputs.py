"""What `train` and `verify` make of a config, and what they refuse before the start-up hook spends its time."""

import contextlib
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from epautotune.cluster.hardware import total_bytes
from epautotune.config.schema import Config, describes_batch
from epautotune.errors import InputError, RunError
from epautotune.files import read_text
from epautotune.training.decoder import Decoder, matches

MAX_TEXT_MB = 256
_GB = 2**30
_REMEDY = "Lower [model] n_layers or moe_inter_dim, which do not change the traffic of a call"


def trainable(config: Config) -> Config:
    """The config with a batch that matches `num_tokens`, where only that is given. Refuses what cannot be trained."""
    for key in (f"{kind}_parallel_degree" for kind in ("tensor", "expert_tensor", "context", "pipeline")):
        if (degree := getattr(config.parallelism, key)) > 1:
            raise InputError(
                f"{config.origin}: [parallelism] {key} = {degree}, but `train` and `verify` have only data and expert "
                f"parallelism. Add --set parallelism.{key}=1; `tune` takes the file as it is."
            )
    if config.deepep.mode != "training":
        raise InputError(
            f'{config.origin}: [deepep] mode = "{config.deepep.mode}" prepares no backward calls. '
            "Add --set deepep.mode=training."
        )
    if config.model.vocab_size < 256:
        raise InputError(
            f"{config.origin}: [model] vocab_size = {config.model.vocab_size} is too small for text read as bytes. "
            "Set it to 256 or more."
        )
    if config.compile.enable:
        _check_compile(config)
    training, num_tokens = config.training, config.deepep.num_tokens
    if num_tokens is None or describes_batch(config):
        return config
    seq_len = next(length for length in range(training.seq_len, 0, -1) if num_tokens % length == 0)
    batch = {"local_batch_size": num_tokens // seq_len, "seq_len": seq_len}
    return config.model_copy(update={"training": training.model_copy(update=batch)})


def shard_degree(config: Config, world_size: int) -> int:
    """Count the ranks that FSDP shards over: 1 where the config names neither data-parallel degree."""
    parallelism = config.parallelism
    if not {"data_parallel_replicate_degree", "data_parallel_shard_degree"} & parallelism.model_fields_set:
        return 1
    replicate, shard = parallelism.data_parallel_replicate_degree, parallelism.data_parallel_shard_degree
    degree = world_size // replicate if shard == -1 else shard
    if replicate * degree != world_size:
        raise InputError(
            f"{config.origin}: [parallelism] data_parallel_replicate_degree = {replicate} and "
            f"data_parallel_shard_degree = {shard} do not multiply to the job's {world_size} rank(s). "
            "Change them, or the number of ranks."
        )
    return degree


def learning_rate(config: Config) -> float:
    return config.optimizer.lr or 3e-3 * min(256 / config.model.dim, 1)


def check_fits(config: Config, device: torch.device, bytes_per_weight: float) -> None:
    """Refuse a model that cannot fit, before the host kills a rank for it."""
    model = config.model
    needed = bytes_per_weight * model.n_layers * model.num_experts * 3 * model.dim * model.expert_width
    if needed > (total := total_bytes(device)):
        raise InputError(
            f"{config.origin}: the experts of {model.n_layers} layer(s) alone need {needed / _GB:.1f} GB on each rank, "
            f"which has {total / _GB:.1f} GB. {_REMEDY}."
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise RunError(f"this rank ran out of memory. {_REMEDY}, or set [activation_checkpoint] mode.") from None


def _check_compile(config: Config) -> None:
    if config.compile.backend not in torch.compiler.list_backends(exclude_tags=()):
        raise InputError(
            f'{config.origin}: [compile] backend = "{config.compile.backend}" is not a back end of torch.compile. '
            'Use "inductor" or "aot_eager".'
        )
    with torch.device("meta"):
        model = Decoder(config, expert_parallel=False)
    names = [name for name, _ in model.named_modules()]
    for pattern in config.compile.eager_modules:
        if not any(matches(name, [pattern]) for name in names):
            known = ", ".join(name for name, _ in model.layers[0].named_modules() if name)
            raise InputError(
                f'{config.origin}: [compile] eager_modules: "{pattern}" names no module. '
                f'Use any of {known}, with "layers.N." in front for one layer only.'
            )


class Text:
    """The training text, as bytes."""

    def __init__(self, config: Config) -> None:
        self._training = config.training
        self._bytes = np.frombuffer(_read(config).encode(), np.uint8)
        self.checksum = f"{zlib.crc32(self._bytes.data):08x}"

    def batch(self, step: int, rank: int, world_size: int) -> Tensor:
        """[local_batch_size, seq_len + 1]. The job's batch depends on its size and not on how ranks divide it."""
        training = self._training
        random = np.random.default_rng([training.seed, step])
        starts = random.integers(len(self._bytes), size=(world_size, training.local_batch_size, 1))[rank]
        windows = self._bytes.take(starts + np.arange(training.seq_len + 1), mode="wrap")
        return torch.from_numpy(windows.astype(np.int64))


def _read(config: Config) -> str:
    path, key = config.training.dataset_path, f"{config.origin}: [training] dataset_path"
    if path is None:
        try:
            from pydoc_data.topics import topics  # the language reference, which ships with Python
        except ImportError:
            raise InputError(f"{key} is unset, and this Python has no pydoc_data. Name a text file.") from None
        return "\n".join(topics[name] for name in sorted(topics))
    try:
        text = read_text(path, MAX_TEXT_MB)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not text.strip():
        raise InputError(f"{key}: {path} is empty. Name a file with text in it.")
    return text
