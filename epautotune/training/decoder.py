"""A small byte-level decoder with an MoE layer in every block, and how its blocks are checkpointed and compiled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epautotune.config.schema import Config, Model
from epautotune.errors import RunError
from epautotune.moe.checkpointing import checkpointed
from epautotune.moe.layer import MoE
from epautotune.space.settings import round_up

Stage = Callable[[Tensor], Tensor]


class Attention(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.n_heads = shape.n_heads or max(shape.dim // 64, 1)
        width = self.n_heads * round_up(-(-shape.dim // self.n_heads), 8)  # fused kernels need heads in steps of 8
        self.wqkv = nn.Linear(shape.dim, 3 * width, bias=False)
        self.wo = nn.Linear(width, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.wqkv(x).unflatten(2, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.wo(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Model, expert_parallel: bool) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.dim, eps=1e-5)
        self.attention = Attention(shape)
        self.moe_norm = nn.RMSNorm(shape.dim, eps=1e-5)
        keys = shape.model_dump(exclude={"name", "flavor", "hf_config", "n_layers", "n_heads", "vocab_size"})
        self.moe = MoE(**keys, expert_parallel=expert_parallel)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.moe(self.moe_norm(x))


class Decoder(nn.Module):
    """Parameters are registered in the order of the forward pass."""

    def __init__(
        self, config: Config, expert_parallel: bool = True, place: Callable[[Block], Stage] = lambda block: block
    ) -> None:
        """`place` may shard or cast each block before the next is allocated, and returns what to call in its stead."""
        super().__init__()
        shape = config.model
        self.embedding = nn.Embedding(shape.vocab_size, shape.dim)
        self.positions = nn.Embedding(config.training.seq_len, shape.dim)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.layers = nn.ModuleList()
        self.stages: list[Stage] = []
        for _ in range(shape.n_layers):
            block = Block(shape, expert_parallel)
            self.layers.append(block)
            self.stages.append(place(block))
        self.norm = nn.RMSNorm(shape.dim, eps=1e-5)
        self.output = nn.Linear(shape.dim, shape.vocab_size, bias=False)

    @property
    def moes(self) -> list[MoE]:
        return [module for module in self.modules() if isinstance(module, MoE)]

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each of `tokens` [batch, seq_len + 1] from those before it."""
        x = self.embedding(tokens[:, :-1]) + self.positions.weight
        for stage in self.stages:
            x = stage(x)
        return F.cross_entropy(self.output(self.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())


def is_expert(parameter_name: str) -> bool:
    return ".moe.experts." in parameter_name


def parameter_dtype(config: Config, device: torch.device) -> torch.dtype:
    name = config.training.mixed_precision_param or ("bfloat16" if device.type == "cuda" else "float32")
    return getattr(torch, name)


Units = dict[str, bool]  # the modules that are wrapped, each as a whole, and whether each is compiled


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in patterns)


def units_of(model: Decoder, compiled: bool, eager_modules: Sequence[str] = ()) -> Units:
    """Each block is one unit, unless it holds an eager module: then its parts are, and the code between them is eager.

    So no graph ever breaks, and a layer's dispatch and combine are either in one graph or in none.
    """

    def split(name: str, module: nn.Module) -> Iterator[tuple[str, bool]]:
        if not compiled or matches(name, eager_modules):
            yield name, False
        elif any(matches(inner, eager_modules) for inner, _ in module.named_modules(prefix=name)):
            for child_name, child in module.named_children():
                yield from split(f"{name}.{child_name}", child)
        else:
            yield name, True

    compiled = compiled and not matches("layers", eager_modules)
    return dict(unit for index, block in enumerate(model.layers) for unit in split(f"layers.{index}", block))


@contextlib.contextmanager
def wrapped(model: Decoder, units: Units, checkpoint_mode: str, compile_backend: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if any(units.values()):
            # All units share the code of one wrapper, and so one allowance of compilations.
            stack.enter_context(torch._dynamo.config.patch(cache_size_limit=64))
            stack.callback(torch.compiler.reset)
        for name, compiled in units.items():
            module = model.get_submodule(name)
            # Checkpoint inside: from outside, a selective policy would save buffers that compiled code then reuses.
            forward = checkpointed(module.forward, checkpoint_mode)
            module.forward = torch.compile(forward, backend=compile_backend, fullgraph=True) if compiled else forward
            stack.callback(delattr, module, "forward")
        try:
            yield
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())
            raise RunError(
                f"torch.compile failed: {cause[:500]}. Set [compile] enable = false, or eager_modules."
            ) from None
