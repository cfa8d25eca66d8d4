"""Checkpointing and compiling a decoder's blocks, with named modules kept out of the compiler."""

import contextlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.moe.checkpointing import checkpointed
from epautotune.training.decoder import Decoder

Units = dict[str, bool]  # the modules that are wrapped, each as a whole, and whether each is compiled


def check_compile(config: Config) -> None:
    """Refuse a misspelt name before the start-up hook spends its time."""
    if not config.compile.enable:
        return
    if config.compile.backend not in torch.compiler.list_backends(exclude_tags=()):
        raise InputError(
            f'{config.origin}: [compile] backend = "{config.compile.backend}" is not a back end of torch.compile. '
            'Use "inductor" or "aot_eager".'
        )
    with torch.device("meta"):
        model = Decoder(config, expert_parallel=False)
    names = [name for name, _ in model.named_modules()]
    for pattern in config.compile.eager_modules:
        if not any(_matches(name, [pattern]) for name in names):
            known = ", ".join(name for name, _ in model.layers[0].named_modules() if name)
            raise InputError(
                f'{config.origin}: [compile] eager_modules: "{pattern}" names no module. '
                f'Use any of {known}, with "layers.N." in front for one layer only.'
            )


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in patterns)


def units_of(model: Decoder, compiled: bool, eager_modules: Sequence[str] = ()) -> Units:
    """Each block is one unit, unless it holds an eager module: then its parts are, and the code between them is eager.

    So no graph ever breaks, and a layer's dispatch and combine are either in one graph or in none.
    """

    def split(name: str, module: nn.Module) -> Iterator[tuple[str, bool]]:
        if not compiled or _matches(name, eager_modules):
            yield name, False
        elif any(_matches(inner, eager_modules) for inner, _ in module.named_modules(prefix=name)):
            for child_name, child in module.named_children():
                yield from split(f"{name}.{child_name}", child)
        else:
            yield name, True

    compiled = compiled and not _matches("layers", eager_modules)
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
