"""`epautotune.apply`: makes the DeepEP calls of an unmodified framework use the winners."""

import atexit
import os
import sys

from epautotune.cluster.hardware import device_of, gpu_of
from epautotune.errors import InputError
from epautotune.frameworks.winners import check_winners
from epautotune.log import ensure_visible, logger
from epautotune.results.format import Result, load_result
from epautotune.space.settings import Pair
from epautotune.state import STATE
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import BufferInfo

# These decide at import whether DeepEP exists, and say nothing when they decide that it does not.
_SILENT_GLUE = ("megatron.core.transformer.moe.fused_a2a", "nemo_automodel.components.moe.megatron.fused_a2a")


class Applied:
    """Winners in force. `undo()`, calling it, or leaving its `with` block brings back what was in force before."""

    def __init__(self, result: Result, origin: str, warn_unused: bool) -> None:
        check_winners(result, origin)
        installed = find_deep_ep(result.backend)
        check_winners(result, origin, installed.release)
        if installed.release not in result.transport.releases:
            raise InputError(
                f"{origin}: is for {result.transport.buffer_title}, which the installed DeepEP ({installed.release}) "
                "lacks. Tune again with this installation."
            )
        self.result, self._warn_unused = result, warn_unused
        self._policy = _FixedPolicy(result, origin, installed.release)
        hidden = result.workload.hidden if result.workload else 0
        self._patch = result.transport.patch(result.transport, installed, self._policy, hidden)
        for earlier in _stack()[-1:]:
            earlier._patch.remove()
        self._patch.install()
        STATE.on_shutdown.append(self)
        atexit.register(self._report)

    def _report(self) -> None:
        if self._patch.in_force and self._warn_unused:
            self._policy.warn_if_unused()

    def undo(self) -> None:
        """Lift the winners, if not done yet. A handle that awaits its backward pass keeps its settings."""
        atexit.unregister(self._report)
        if self in STATE.on_shutdown:
            STATE.on_shutdown.remove(self)
        if self._patch.in_force:
            self._report()
            self._patch.remove()
            for earlier in _stack()[-1:]:
                earlier._patch.install()

    __call__ = undo

    def __enter__(self) -> "Applied":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _stack() -> list[Applied]:
    return [callback for callback in STATE.on_shutdown if isinstance(callback, Applied)]


class _FixedPolicy:
    """Always gives a result's winners, refuses what they do not fit, and tells the user what became of them."""

    def __init__(self, result: Result, origin: str, release: str) -> None:
        self._result, self._pair, self._origin, self._release = result, result.pair, origin, release
        self._used = self._refused = False

    def settings(self, info: BufferInfo) -> Pair:
        return self._pair

    def room_for(self, info: BufferInfo) -> list[Pair]:
        return [self._pair]

    def before_build(self, info: BufferInfo) -> None:
        try:
            self.admit(info, self._pair)
        except InputError as error:
            self.passed_over(info, error, prepared=True)
        # After `apply(setup(...))` the hook's Buffer is still alive, and a second one is unsafe across nodes.
        if (backend := STATE.backend) is not None and not backend.target.transport.plain:
            STATE.backend = STATE.settings = None
            backend.close()

    def admit(self, info: BufferInfo, pair: Pair) -> None:
        if info.transport != self._result.transport:
            raise InputError(
                f"{self._origin}: is for {self._result.transport.buffer_title}, and the framework builds "
                f'{info.transport.buffer_title}. Tune again with [deepep] backend = "{info.transport.name}".'
            )
        check_winners(self._result, self._origin, self._release, gpu_of(device_of(None)), info)

    def took_effect(self, info: BufferInfo) -> None:
        first, self._used = not self._used, True
        if not first or info.rank != 0:
            return
        logger.info("the winners took effect on %d ranks: %s", info.num_ranks, self._pair)
        tuned_on = self._result.environment
        if tuned_on and tuned_on.gpu and tuned_on.gpu != (gpu := gpu_of(device_of(None)).name):
            logger.warning(
                "%s was tuned on %s and not on %s, so other settings may be faster", self._origin, tuned_on.gpu, gpu
            )

    def passed_over(self, info: BufferInfo, error: InputError, prepared: bool) -> None:
        self._refused = True
        if prepared:
            raise error
        if info.rank == 0:
            logger.warning("a buffer built before apply() keeps its own settings: %s", error)

    def warn_if_unused(self) -> None:
        if self._used:
            return
        cause = (
            "they did not fit the framework's buffer"
            if self._refused
            else f"it made no normal-mode dispatch on {self._result.transport.buffer_title}. Check that the "
            "framework has DeepEP switched on, and that it runs the model in this process and not in one that it starts"
        )
        logger.warning("the winners of %s never took effect in this process: %s.", self._origin, cause)


def apply(result: Result | str | os.PathLike[str], *, warn_unused: bool = True) -> Applied:
    """Make this process's normal-mode DeepEP calls use the winners, whatever settings their caller passes.

    Call it on every rank, before the framework is imported or at least before it builds its buffer. It needs neither
    torch.distributed nor a GPU. `warn_unused=False` is for a process that may rightly make no DeepEP call.
    """
    ensure_visible()
    if isinstance(result, Result):
        applied = Applied(result, "the result", warn_unused)
    elif isinstance(result, str | os.PathLike):
        applied = Applied(load_result(result), os.fspath(result), warn_unused)
    else:
        raise InputError(f"apply() cannot use a {type(result).__name__}. Pass a Result or the path of a result file.")
    for name in _SILENT_GLUE:
        if not getattr(sys.modules.get(name), applied.result.transport.glue_flag, True):
            logger.warning("%s was imported before apply() and did not find DeepEP. Call apply() first.", name)
    return applied
