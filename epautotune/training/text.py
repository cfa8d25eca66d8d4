"""The training text, as bytes."""

import zlib

import numpy as np
import torch
from torch import Tensor

from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.files import read_text

MAX_TEXT_MB = 256


class Text:
    def __init__(self, config: Config) -> None:
        self._training = config.training
        self._bytes = np.frombuffer(_read(config).encode(), np.uint8)

    @property
    def checksum(self) -> str:
        return f"{zlib.crc32(self._bytes.data):08x}"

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
