"""The checkpoints of `train`: a folder with one distributed checkpoint, `step-N`, for each of its last two saves.

A save gets that name only once it is whole, so a job that is killed leaves the earlier ones as they were.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ValidationError

from epautotune.cluster.channel import open_channel
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.files import read_text, try_lock, write_atomically
from epautotune.log import logger
from epautotune.training.inputs import Text, learning_rate

_KEPT = 2  # so that a damaged save is not the end of the run
_RUN_FILE = "run.json"


class _Run(BaseModel):
    """What a save was trained with, under the names that messages use."""

    model: dict[str, Any]  # a save is of no use with other values
    course: dict[str, Any]  # other values give other losses from here on


class Saves:
    """Saves and resumes a run. Every method but `due` is collective, and an error on one rank is raised on all."""

    def __init__(self, folder: Path, every: int | None, config: Config, text: Text) -> None:
        self.last = 0  # the step of the newest save
        self._folder, self._every, self._last_step = folder, every, config.training.steps
        training, shape = config.training, config.model.model_dump(mode="json", exclude={"name", "flavor", "hf_config"})
        model = {f"[model] {key}": value for key, value in shape.items()} | {"[training] seq_len": training.seq_len}
        course = {
            "the job's batch (ranks x [training] local_batch_size)": dist.get_world_size() * training.local_batch_size,
            "the checksum of the text": text.checksum,
            "[training] seed": training.seed,
            "[training] max_norm": training.max_norm,
            "[optimizer] lr": learning_rate(config),
            "[optimizer] weight_decay": config.optimizer.weight_decay,
        }
        self.run = _Run(model=model, course=course)

    def due(self, step: int) -> bool:
        return step == self._last_step or bool(self._every and step % self._every == 0)

    def load(self, state: dict[str, Any]) -> None:
        path = self._folder / f"step-{self.last}"
        try:
            dcp.load(state, storage_reader=dcp.FileSystemReader(path))
        except dcp.CheckpointException as error:
            raise _unreadable(path, _cause(error)) from None

    def save(self, step: int, state: dict[str, Any]) -> None:
        draft, path = self._folder / f".step-{step}.partial", self._folder / f"step-{step}"
        try:
            metadata = dcp.save(state, storage_writer=dcp.FileSystemWriter(draft))
        except dcp.CheckpointException as error:
            raise self._unsaved(step, _cause(error)) from None
        with open_channel() as channel:
            if channel.leads:
                try:
                    written = {place.relative_path for place in metadata.storage_data.values()}
                    if written - {file.name for file in draft.iterdir()}:
                        raise self._unsaved(step, "rank 0 does not see the files of all ranks")
                    write_atomically(draft / _RUN_FILE, self.run.model_dump_json(indent=1))
                    draft.rename(path)
                except OSError as error:
                    raise self._unsaved(step, error.strerror) from None
                _remove_old(self._folder)
            channel.barrier()
        self.last = step

    def _unsaved(self, step: int, cause: str | None) -> RunError:
        kept = f" The save of step {self.last} is intact." if self.last else ""
        return RunError(
            f"{self._folder}: step {step} was not saved ({cause}).{kept} --checkpoint needs a folder with room, "
            "which all nodes share."
        )


@contextlib.contextmanager
def open_saves(folder: Path, every: int | None, config: Config, text: Text) -> Iterator[Saves]:
    """Take the folder for this job, and check that its last save fits the config. Collective."""
    saves = Saves(folder, every, config, text)
    with contextlib.ExitStack() as held:
        with open_channel() as channel:
            if channel.leads:
                _take(folder, held)
                if last := max(_steps(folder), default=0):
                    _check(folder / f"step-{last}", saves.run)
            saves.last = channel.broadcast(last if channel.leads else 0)
        yield saves


def _take(folder: Path, held: contextlib.ExitStack) -> None:
    if (folder / _RUN_FILE).is_file() and re.fullmatch(r"step-\d+", folder.resolve().name):
        raise InputError(f"{folder}: is one save. Give --checkpoint the folder that holds it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not try_lock(held.enter_context((folder / ".lock").open("a"))):
            raise InputError(f"{folder}: another job is saving there. Wait for it, or choose another folder.")
        for draft in folder.glob(".step-*.partial"):
            shutil.rmtree(draft)
    except OSError as error:
        raise InputError(f"{folder}: cannot hold checkpoints ({error.strerror}). Choose another folder.") from None


def _steps(folder: Path) -> list[int]:
    return sorted(int(found[1]) for path in folder.iterdir() if (found := re.fullmatch(r"step-([1-9]\d*)", path.name)))


def _check(path: Path, run: _Run) -> None:
    try:
        saved = _Run.model_validate_json(read_text(path / _RUN_FILE, 1))
    except (InputError, ValidationError):
        raise _unreadable(path, f"its {_RUN_FILE} is missing or damaged") from None
    if changes := _changes(saved.model, run.model):
        raise InputError(f"{path}: is of another model: {changes}. Restore the config, or choose another folder.")
    if changes := _changes(saved.course, run.course):
        logger.warning("%s: the losses will not be those of an unbroken run: %s", path, changes)


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in now if key in saved and saved[key] != now[key]]
    return "; ".join(f"{key} was {json.dumps(saved[key])} and is {json.dumps(now[key])}" for key in keys)


def _remove_old(folder: Path) -> None:
    for step in _steps(folder)[:-_KEPT]:
        if (folder / f"step-{step}" / _RUN_FILE).is_file():  # or else it is not ours
            with contextlib.suppress(OSError):  # the next save tries again
                shutil.rmtree((folder / f"step-{step}").rename(folder / f".step-{step}.partial"))


def _unreadable(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: cannot be resumed ({cause}). Move it away to resume from the save before, or choose another folder."
    )


def _cause(error: dcp.CheckpointException) -> str:
    rank, (failure, _) = min(error.failures.items())
    first_line = (str(failure) or type(failure).__name__).partition("\n")[0]
    return f"on rank {rank}: {first_line[:300]}"
