"""The training loop, with plain data parallelism or FSDP, and its checkpoints."""

import contextlib
import json
import math
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from epautotune.cluster.channel import open_channel
from epautotune.cluster.placement import group_size
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.files import read_text, try_lock, write_atomically
from epautotune.log import logger
from epautotune.moe.shares import Share, current_share
from epautotune.training.decoder import Block, Decoder, Stage, is_expert, parameter_dtype, units_of, wrapped
from epautotune.training.inputs import Text, learning_rate, shard_degree
from epautotune.transports.protocol import synchronize

# A checkpoint folder has one distributed checkpoint, `step-N`, for each of the last two saves.
# A save gets that name only once it is whole, so a job that is killed leaves the earlier ones as they were.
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


class Replicated:
    """Every rank holds all dense parameters, and each expert-parallel group all experts.

    As under FSDP, the model computes in its own dtype, and gradients are summed and applied in FP32.
    """

    def __init__(self, config: Config, device: torch.device, group_size: int) -> None:
        self._world_size = dist.get_world_size()
        self.dense_copies, self.expert_copies = self._world_size, self._world_size // group_size
        self._expert_peers = None
        if self.expert_copies > 1:
            peers = [list(range(first, self._world_size, group_size)) for first in range(group_size)]
            self._expert_peers, _ = dist.new_subgroups_by_enumeration(peers)
        with device:
            self.model = Decoder(config)
        self.parameters = {name: nn.Parameter(weight.detach()) for name, weight in self.model.named_parameters()}
        self._working = dict(self.model.to(parameter_dtype(config, device)).named_parameters())

    def backward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            for name, weight in self._working.items():
                if weight.dtype != torch.float32:  # otherwise the two share their memory
                    weight.copy_(self.parameters[name])
        loss = self.model(tokens)
        loss.backward()
        self._reduce([name for name in self._working if not is_expert(name)], None, self.dense_copies)
        self._reduce([name for name in self._working if is_expert(name)], self._expert_peers, self.expert_copies)
        self.model.zero_grad()
        return loss.detach()

    def _reduce(self, names: list[str], group: dist.ProcessGroup | None, copies: int) -> None:
        grads = [grad.flatten() for name in names if (grad := self._working[name].grad) is not None]
        flat = torch.cat(grads).float()
        if copies > 1:
            dist.all_reduce(flat, group=group)
        # Experts too: theirs already holds the sum over their group, so `copies` would leave it too large.
        flat /= self._world_size
        for name, grad in zip(names, flat.split([len(grad) for grad in grads]), strict=True):
            self.parameters[name].grad = grad.view_as(self.parameters[name])


class _Gathered(nn.Module):
    """Has FSDP gather `parts` around a call that uses them.

    Sharding the experts' own module would put FSDP's hooks between dispatch and combine, and so break the graph there.
    """

    def __init__(self, parts: Iterable[nn.Module], call: Stage) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self._call = call.__call__  # type: ignore[operator]  # not the module, which would be registered as a part

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x)


class Sharded:
    """FSDP2 and HSDP. Dense parameters are sharded over the job, and experts over the ranks that hold the same ones."""

    def __init__(self, config: Config, device: torch.device, group_size: int, degree: int) -> None:
        world_size = dist.get_world_size()
        self._group_size = group_size
        self._expert_degree = degree // math.gcd(degree, group_size)  # expert parallelism has split them already
        self.dense_copies, self.expert_copies = world_size // degree, world_size // group_size // self._expert_degree
        self._dense_mesh = _mesh(device, self.dense_copies, degree, 1)
        self._expert_mesh = _mesh(device, self.expert_copies, self._expert_degree, group_size)
        self._policy = MixedPrecisionPolicy(parameter_dtype(config, device), reduce_dtype=torch.float32)
        self._stages: list[nn.Module] = []
        with device:
            self.model = model = Decoder(config, place=self._shard_block)
        self._root = _Gathered([model.embedding, model.positions, *self._stages, model.norm, model.output], model)
        fully_shard(self._root, mesh=self._dense_mesh, mp_policy=self._policy)
        self.parameters = dict(model.named_parameters())

    def _shard_block(self, block: Block) -> nn.Module:
        experts = block.moe.experts
        inner = _Gathered([experts], block)
        dense = [part for part in (*block.children(), *block.moe.children()) if part not in (block.moe, experts)]
        outer = _Gathered([*dense, inner], inner)
        with torch.device("cpu"):  # for FSDP's own bookkeeping; the block was built under the GPU as default device
            fully_shard(inner, mesh=self._expert_mesh, mp_policy=self._policy, shard_placement_fn=self._placement)
            fully_shard(outer, mesh=self._dense_mesh, mp_policy=self._policy)
        self._stages.append(outer)
        return outer

    def _placement(self, parameter: nn.Parameter) -> Shard:
        """A rank may hold fewer experts than there are shards."""
        uneven = [size % self._expert_degree != 0 for size in parameter.shape]
        return Shard(1 if uneven[0] and not uneven[1] else 0)

    def backward(self, tokens: Tensor) -> Tensor:
        loss = self._root(tokens)
        loss.backward()
        for name, parameter in self.parameters.items():
            # FSDP took the mean over the groups, of gradients that are each a sum over the group's ranks.
            if is_expert(name) and parameter.grad is not None:
                parameter.grad.div_(self._group_size)
        return loss.detach()


def _mesh(device: torch.device, copies: int, shards: int, stride: int) -> DeviceMesh:
    mesh = init_device_mesh(device.type, (copies, shards, stride), mesh_dim_names=("replicate", "shard", "ep"))
    return mesh["replicate", "shard"] if copies > 1 else mesh["shard"]


class Step(NamedTuple):
    step: int
    loss: float  # the mean over all ranks
    grad_norm: float  # of the whole model, before clipping
    step_ms: float


def train(config: Config, text: Text, device: torch.device, saves: Saves | None = None) -> Iterator[Step]:
    """Train, from the last of `saves` if there is one. Collective, after `setup()`. All ranks yield the same losses."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(config.training.seed)
    size, degree = group_size(config, world_size), shard_degree(config, world_size)
    parallel = Sharded(config, device, size, degree) if degree > 1 else Replicated(config, device, size)
    model, parameters = parallel.model, parallel.parameters
    # Two groups, since one fused call cannot span the two meshes of FSDP.
    groups = [{"params": [p for name, p in parameters.items() if is_expert(name) == kind]} for kind in (False, True)]
    decay = config.optimizer.weight_decay
    optimizer = torch.optim.AdamW(groups, learning_rate(config), betas=(0.9, 0.95), weight_decay=decay, fused=True)
    units = units_of(model, config.compile.enable, config.compile.eager_modules)
    if saves and saves.last:
        saves.load(_state(parallel, optimizer))
    with wrapped(model, units, config.activation_checkpoint.mode, config.compile.backend):
        for step in range((saves.last if saves else 0) + 1, config.training.steps + 1):
            began = time.perf_counter()
            local_loss = parallel.backward(text.batch(step, rank, world_size).to(device))
            loss, grad_norm = _clip(parallel, local_loss, config.training.max_norm, step)
            optimizer.step()
            optimizer.zero_grad()
            for moe in model.moes:
                moe.balance()
            synchronize(device)
            yield Step(step, loss, grad_norm, 1000 * (time.perf_counter() - began))
            if saves and saves.due(step):
                saves.save(step, _state(parallel, optimizer))


def _state(parallel: Replicated | Sharded, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return all that a step changes, under the same keys in every layout. Loading into it loads the run.

    A batch depends only on the seed and the step, no step draws from torch's generators, and the rate is constant.
    """
    model, weights, moments = parallel.model, {}, {}
    for name, parameter in parallel.parameters.items():
        state = optimizer.state[parameter]
        if not state:  # torch would fill it with an empty step, which the comparison of steps would count
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        share = current_share() if is_expert(name) else Share()
        weights[name] = share.to_saved(parameter.detach())
        moments[name] = {key: value if key == "step" else share.to_saved(value) for key, value in state.items()}
    weights |= {name: bias for name, bias in model.named_buffers() if name.endswith(".expert_bias")}
    return {"model": weights, "optimizer": moments}


def _clip(parallel: Replicated | Sharded, local_loss: Tensor, max_norm: float, step: int) -> tuple[float, float]:
    """Clips by the global norm, and returns the job's loss and that norm. On a non-finite gradient every rank stops."""
    grads: dict[str, Any] = {name: parameter.grad for name, parameter in parallel.parameters.items()}
    grads = {name: grad.to_local() if hasattr(grad, "to_local") else grad for name, grad in grads.items()}
    norms = torch.stack([local_loss, *(torch.linalg.vector_norm(grad) for grad in grads.values())]).double()
    norms[1:].square_()
    dist.all_reduce(norms)
    loss, *sums = norms.tolist()
    loss /= dist.get_world_size()
    squares = {
        name: total / (parallel.expert_copies if is_expert(name) else parallel.dense_copies)
        for name, total in zip(grads, sums, strict=True)
    }
    for name in reversed(squares):
        if not math.isfinite(squares[name]):
            raise RunError(
                f"step {step}: the gradient of {name} is not finite, the first such in backward order (the loss is "
                f"{loss:.4g}). The optimizer step was not taken. Run `epautotune verify` on this config, "
                "or lower [optimizer] lr."
            )
    norm = math.sqrt(sum(squares.values()))
    if norm > max_norm:
        torch._foreach_mul_(list(grads.values()), max_norm / norm)
    return loss, norm
