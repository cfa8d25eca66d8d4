"""`epautotune.enable`: the one switch, which takes effect when DeepEP is imported, here and in processes started here.

Nothing heavy is imported before that: a script may still choose its GPUs, and a process may never need DeepEP.
"""

import atexit
import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from epautotune.cluster import processes
from epautotune.cluster.guest import own_imports
from epautotune.cluster.processes import IN_USE, SWITCH_VARIABLE, is_first_rank, is_launcher, name_untuned, switched_off
from epautotune.errors import InputError
from epautotune.log import ensure_visible, logger
from epautotune.transports import installed

if TYPE_CHECKING:
    from epautotune.config.load import ConfigSource
    from epautotune.config.schema import Config

_SITE = str(Path(__file__).with_name("site"))
SERVE_VARIABLE = "EPAUTOTUNE_SERVE"  # 1, or the path of a config
_STATE, _OPTIMIZERS = "epautotune.state", "torch.optim.optimizer"  # import torch, so they are waited for too
_FIRST_STEPS = 3  # by which every pipeline stage has dispatched, even if loading a checkpoint made a dummy step
_COMPILER = "torch._dynamo"  # which our wrappers import at their first call


class Switch(installed.ImportWatcher):
    """A finder that takes over DeepEP once it is imported. `undo()` switches it off, as `shutdown()` does."""

    awaited: tuple[str, ...] = (_STATE, _OPTIMIZERS, _COMPILER, *installed.PACKAGES, *installed.BUILDERS)

    def __init__(self, config_json: str, quiet: bool) -> None:
        """`quiet` is for a process that may rightly make no DeepEP call."""
        self.config_json, self._quiet = config_json, quiet
        self._undo: list[Callable[[], object]] = []
        self._steps: Counter[int] | None = Counter()  # by optimizer, until the job has been looked at
        sys.meta_path.insert(0, self)
        if not quiet:
            atexit.register(self._report)
        try:
            for module in [module for name in self.awaited if (module := sys.modules.get(name))]:
                self._imported(module)
        except BaseException:
            self.undo()
            raise

    def execute(self, run: installed.Function, module: ModuleType) -> None:
        with installed.sparing_plugins(module.__name__) if module.__name__ in installed.PACKAGES else own_imports():
            run(module)
        if self in sys.meta_path:
            self._imported(module)

    def _imported(self, module: ModuleType) -> None:
        if (name := module.__name__) == _STATE:
            module.STATE.on_shutdown.append(self.undo)
        elif name == _OPTIMIZERS:
            self._undo.append(module.register_optimizer_step_post_hook(self._stepped).remove)
        elif name in installed.BUILDERS:
            self._name_when_built(module, *installed.BUILDERS[name])
        elif name in installed.PACKAGES and (imitation := installed.Installed(module).imitation):
            self._name_when_built(module, f"{imitation}'s stand-in for DeepEP", "Buffer.__init__")
        elif name in installed.PACKAGES:
            self._take_over(module)

    @own_imports()
    def _take_over(self, module: ModuleType) -> None:
        from epautotune.config.schema import Config, is_disabled
        from epautotune.frameworks.watch import watch
        from epautotune.results.format import load_result

        atexit.unregister(self._report)
        if is_disabled():  # a script may set it for itself, or for one of its processes
            return
        ensure_visible()
        config = Config.model_validate_json(self.config_json)
        if not (path := config.deepep.result):
            patches = watch(installed.Installed(module), config, warn_unused=not self._quiet)
            self._steps = self._steps if patches else None  # no call would be seen
            for patch in patches:
                patch.install()
                self._undo.append(patch.remove)
        elif installed.find_deep_ep(load_result(path).backend).module is module:
            from epautotune.frameworks.apply import apply

            self._undo.append(apply(path, warn_unused=not self._quiet).undo)

    def _name_when_built(self, module: ModuleType, title: str, builder: str) -> None:
        self._undo.append(installed.notice_calls(module, builder, functools.partial(name_untuned, title)))

    def _stepped(self, optimizer: object, *_: object) -> None:
        # The hook stays, as torch is in the middle of its list.
        if not sys.modules["torch"].compiler.is_compiling() and self._steps is not None:
            self._steps[id(optimizer)] += 1
            if self._steps[id(optimizer)] == _FIRST_STEPS:
                self._steps = None
                _say_if_never_called()

    def _report(self) -> None:
        if is_first_rank() and not is_launcher() and not IN_USE:
            logger.warning("epautotune never took effect in this process, as it did not import DeepEP")

    def undo(self) -> None:
        atexit.unregister(self._report)
        while self._undo:
            self._undo.pop()()
        IN_USE.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            _stop_passing_on()


def _say_if_never_called() -> None:
    """After a job's first steps, say so if none of its ranks has called a transport that is tuned."""
    state = sys.modules.get("epautotune.state")
    if IN_USE or not is_first_rank() or (state and state.STATE.result):  # `setup` says what it uses
        return
    from epautotune.cluster.channel import Notices

    if Notices(processes.CALLS).is_first(processes.CALLS):
        IN_USE.add("another")
        processes.warn(
            "the job has trained for some steps with no call of DeepEP, so nothing is tuned. Its tokens may go by "
            "all-to-all or another transport. Choose DeepEP or Hybrid-EP in the framework's options"
        )


def _current() -> Switch | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Switch)), None)


@own_imports()
def enable(config: "ConfigSource | None" = None) -> None:
    """Tune inside any framework that uses DeepEP, for the shapes that it sends and against its own settings.

    Call it on every rank, before the framework builds its buffer. `config` is a path or a mapping with a [deepep]
    table, and needs no [model]. Processes that this one starts inherit the switch. With no `config`,
    a switch that is on already stays as it is.
    """
    if not switched_off() and (config is not None or _current() is None):
        switch_on(load_switch(config))


def load_switch(source: "ConfigSource | None", overrides: Sequence[str] = ()) -> "Config":
    """Load a config whose shape is to be learnt from the calls. It tunes unless it says otherwise."""
    from epautotune.config.load import load_config

    any_shape = ["dim=1", "num_experts=1", "top_k=1", "num_expert_groups=1", "num_limited_groups=1", "hf_config="]
    config = load_config({} if source is None else source, [*overrides, *(f"model.{key}" for key in any_shape)])
    return config if "autotune" in config.deepep.model_fields_set else config.with_deepep(autotune=True)


def switch_on(config: "Config", quiet: bool = False, replaces: bool = False) -> None:
    """`replaces` is for a caller who knows that an earlier switch has seen no buffer yet."""
    from epautotune.results.fit import load_baseline, load_given

    ensure_visible()
    if config.deepep.result:
        load_given(config.deepep.result)
    if config.deepep.baseline:  # every rank sizes its buffer by it, and the sizes must agree
        load_baseline(config)
    config_json = config.model_dump_json(exclude_unset=True)
    if (earlier := _current()) and earlier.config_json != config_json:
        if not replaces and any(name in sys.modules for name in installed.PACKAGES):
            raise InputError("epautotune is switched on already, with another config. Keep one of the two.")
        earlier.undo()
    os.environ[SWITCH_VARIABLE] = config_json
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *_other_paths()])
    if _current() is None:
        Switch(config_json, quiet)


def _other_paths() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != _SITE] if paths else []


def _stop_passing_on() -> None:
    os.environ.pop(SWITCH_VARIABLE, None)
    if paths := _other_paths():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def serve() -> None:
    """In a server's plugin: switch on for inference if asked to, or take up the switch that a launcher passed on."""
    value = os.environ.get(SERVE_VARIABLE, "").strip()
    if os.environ.get(SWITCH_VARIABLE):
        resume()  # Ray forwards the switch without the PYTHONPATH that would have done this
    elif value.lower() not in ("", "0", "false", "no", "off") and not switched_off():
        from epautotune.results.fit import load_given, warn_of_caveats

        config = load_switch(None if value.lower() in ("1", "true", "yes", "on") else value, ["deepep.mode=inference"])
        switch_on(config, quiet=True)  # some of a server's processes never dispatch
        if path := config.deepep.result:
            warn_of_caveats(load_given(path), str(path))


def resume() -> None:
    """Switch on in a process that has inherited the switch, unless it runs one of our own commands."""
    if not (config_json := os.environ.get(SWITCH_VARIABLE)) or _current():
        return
    # While Python starts, sys.argv has only "-m" where the module's name will be.
    program = "".join(sys.orig_argv[-len(sys.argv) :][:1])
    if (program.removeprefix("-m").partition(".")[0] if sys.argv[0] == "-m" else Path(program).name) == "epautotune":
        _stop_passing_on()
    else:
        Switch(config_json, quiet=True)
