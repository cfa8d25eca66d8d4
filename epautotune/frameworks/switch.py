"""`epautotune.enable`: the one switch, which takes effect when DeepEP is imported, here and in processes started here.

Nothing heavy is imported before that: a script may still choose its GPUs, and a process may never need DeepEP.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from epautotune.cluster.processes import SWITCH_VARIABLE
from epautotune.errors import InputError
from epautotune.log import ensure_visible, logger
from epautotune.transports.importing import PACKAGES, sparing_plugins

if TYPE_CHECKING:
    from epautotune.config.load import ConfigSource
    from epautotune.config.schema import Config

_SITE = str(Path(__file__).with_name("site"))


class Switch:
    """A finder that takes over DeepEP once it is imported. `undo()` switches it off, as `shutdown()` does."""

    def __init__(self, config_json: str, inherited: bool) -> None:
        self.config_json, self._inherited = config_json, inherited
        self._undo: list[Callable[[], object]] = []
        self._finding = False
        sys.meta_path.insert(0, self)
        for name in PACKAGES:
            if module := sys.modules.get(name):
                self._take_over(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in PACKAGES or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with sparing_plugins(name):
                    execute(module)
                if self in sys.meta_path:
                    self._take_over(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _take_over(self, module: ModuleType) -> None:
        from epautotune.config.schema import Config
        from epautotune.frameworks.watch import watch
        from epautotune.state import STATE

        if self.undo not in STATE.on_shutdown:
            STATE.on_shutdown.append(self.undo)
        self._undo += watch(module, Config.model_validate_json(self.config_json), warn_unused=not self._inherited)

    def undo(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
            os.environ.pop(SWITCH_VARIABLE, None)
        while self._undo:
            self._undo.pop()()


def _current() -> Switch | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Switch)), None)


def enable(config: "ConfigSource | None" = None) -> None:
    """Tune inside any framework that uses DeepEP, for the shapes that it sends and against its own settings.

    Call it on every rank, before the framework builds its buffer. `config` is a path or a mapping with a [deepep]
    table, and needs no [model]. Processes that this one starts inherit the switch.
    """
    switch_on(load_switch(config))


def load_switch(source: "ConfigSource | None", overrides: Sequence[str] = ()) -> "Config":
    """Load a config whose shape is to be learnt from the calls. It tunes unless it says otherwise."""
    from epautotune.config.load import load_config

    any_shape = ["dim=1", "num_experts=1", "top_k=1", "num_expert_groups=1", "num_limited_groups=1", "hf_config="]
    config = load_config({} if source is None else source, [*overrides, *(f"model.{key}" for key in any_shape)])
    return config if "autotune" in config.deepep.model_fields_set else config.with_deepep(autotune=True)


def switch_on(config: "Config") -> None:
    ensure_visible()
    if switched_off():
        return
    config_json = config.model_dump_json(exclude_unset=True)
    if (earlier := _current()) and earlier.config_json != config_json:
        if any(name in sys.modules for name in PACKAGES):
            raise InputError("epautotune is switched on already, with another config. Keep one of the two.")
        earlier.undo()
    pass_on(config_json)
    if _current() is None:
        Switch(config_json, inherited=False)


def pass_on(config_json: str) -> None:
    """Have the processes that this one starts switch on too."""
    os.environ[SWITCH_VARIABLE] = config_json
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *paths])


def resume() -> None:
    """Switch on in a process that has inherited the switch."""
    if (config_json := os.environ.get(SWITCH_VARIABLE)) and _current() is None:
        Switch(config_json, inherited=True)


def is_first_rank() -> bool:
    """Tell whether this process speaks for the job, also before torch.distributed is up."""
    dist = sys.modules.get("torch.distributed")
    return bool(dist.get_rank() == 0 if dist and dist.is_initialized() else os.environ.get("RANK", "0") == "0")


def switched_off() -> bool:
    """Tell whether the framework must be left alone, and say so if it must."""
    from epautotune.config.deepep import is_disabled

    if is_disabled() and is_first_rank():
        ensure_visible()
        logger.info("EPAUTOTUNE_DISABLE is set, so nothing is tuned or patched: the framework keeps its own settings")
    return is_disabled()
