"""`epautotune.apply`: makes the DeepEP calls of an unmodified framework use the winners."""

import atexit
import contextlib
import os
import sys

from epautotune.cluster.hardware import device_of, gpu_of
from epautotune.errors import InputError, RunError
from epautotune.frameworks.switch import is_first_rank, switched_off
from epautotune.frameworks.winners import check_winners
from epautotune.log import ensure_visible, logger
from epautotune.results.format import Result, load_result
from epautotune.space.settings import Pair
from epautotune.state import STATE
from epautotune.transports.deepep_backend import DeepEPBackend
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import BufferInfo, Patch, PatchPolicy

# These decide at import whether DeepEP exists, and say nothing when they decide that it does not.
_SILENT_GLUE = ("megatron.core.transformer.moe.fused_a2a", "nemo_automodel.components.moe.megatron.fused_a2a")


class Applied:
    """Winners in force. `undo()`, calling it, or leaving its `with` block brings back what was in force before."""

    _in_force = False

    def __init__(self, result: Result | None, policy: PatchPolicy | None = None, patch: Patch | None = None) -> None:
        """Install the patch. With no policy the handle is inert, and `result` is None if no file was read."""
        self._result, self._policy, self._patch = result, policy, patch
        if policy is None:
            return
        for earlier in _stack()[-1:]:
            earlier._lift()
        self._install()
        STATE.on_shutdown.append(self)
        atexit.register(self._report)

    @property
    def result(self) -> Result | None:
        """The applied result. It has no gain if the framework's buffer turned its winners away."""
        if self._result and isinstance(self._policy, _FixedPolicy) and self._policy.turned_away:
            return self._result.model_copy(update={"gain": None})
        return self._result

    def _install(self) -> None:
        self._in_force = True
        if self._patch:
            self._patch.install(calls=isinstance(self._policy, _FixedPolicy))

    def _lift(self) -> None:
        self._in_force = False
        if self._patch:
            self._patch.remove()

    def _report(self) -> None:
        if self._in_force and isinstance(self._policy, _FixedPolicy):
            self._policy.warn_if_unused()

    def undo(self) -> None:
        """Lift the winners, if not done yet. A handle that awaits its backward pass keeps its settings."""
        atexit.unregister(self._report)
        if self in STATE.on_shutdown:
            STATE.on_shutdown.remove(self)
        if self._in_force:
            self._report()
            self._lift()
            for earlier in _stack()[-1:]:
                earlier._install()

    __call__ = undo

    def __enter__(self) -> "Applied":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _stack() -> list[Applied]:
    return [callback for callback in STATE.on_shutdown if isinstance(callback, Applied)]


class OwnSettings(PatchPolicy):
    """Leaves every call to the framework, which may adopt `setup`'s buffer."""

    def give_up_backend(self) -> DeepEPBackend | None:
        return give_up_backend()


class _FixedPolicy(OwnSettings):
    """Always gives a result's winners, refuses what they do not fit, and tells the user what became of them."""

    def __init__(self, result: Result, origin: str, release: str, warn_unused: bool) -> None:
        self._result, self._pair, self._origin, self._release = result, result.pair, origin, release
        self._warn_unused, self._used, self._refused = warn_unused, False, False
        self._name = "the stated settings" if result.kept_baseline else "the winners"

    def settings(self, info: BufferInfo) -> Pair:
        return self._pair

    def room_for(self, info: BufferInfo) -> list[Pair]:
        return [self._pair]

    def before_build(self, info: BufferInfo) -> None:
        try:
            self.admit(info, self._pair)
        except InputError as error:
            self.passed_over(info, error, prepared=True)

    def admit(self, info: BufferInfo, pair: Pair) -> None:
        if info.transport != self._result.transport:
            raise InputError(
                f"{self._origin}: is for {self._result.transport.buffer_title}, and the framework builds "
                f'{info.transport.buffer_title}. Tune again with [deepep] backend = "{info.transport.name}".'
            )
        check_winners(self._result, self._origin, self._release, gpu_of(device_of(None)), info)

    def took_effect(self, info: BufferInfo, own_sms: int) -> None:
        first, self._used = not self._used, True
        if not first or info.rank != 0:
            return
        logger.info("%s took effect on %d ranks: %s", self._name, info.num_ranks, self._pair)
        baseline = self._result.reference
        if baseline and not self._result.kept_baseline and own_sms not in (0, baseline.pair.num_sms):
            logger.warning(
                "the gain of %s was measured against %d SMs, but the framework's own setting is %d, which may be "
                "faster than the winners. Tune again with [deepep] num_sms = %d",
                *(self._origin, baseline.pair.num_sms, own_sms, own_sms),
            )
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

    @property
    def turned_away(self) -> bool:
        return self._refused and not self._used

    def warn_if_unused(self) -> None:
        if self._used or not self._warn_unused:
            return
        cause = (
            "they did not fit the framework's buffer"
            if self._refused
            else f"it made no normal-mode dispatch on {self._result.transport.buffer_title}. Check that the "
            "framework has DeepEP switched on, and that it runs the model in this process and not in one that it starts"
        )
        logger.warning("%s of %s never took effect in this process: %s.", self._name, self._origin, cause)


def apply(result: Result | str | os.PathLike[str], *, warn_unused: bool = True) -> Applied:
    """Make this process's normal-mode DeepEP calls use the winners, whatever settings their caller passes.

    Call it on every rank, before the framework is imported or at least before it builds its buffer. It needs neither
    torch.distributed nor a GPU. `warn_unused=False` is for a process that may rightly make no DeepEP call.
    With no confirmed winner, or with EPAUTOTUNE_DISABLE set, the framework keeps its own settings.
    """
    ensure_visible()
    if not isinstance(result, Result | str | os.PathLike):
        raise InputError(f"apply() cannot use a {type(result).__name__}. Pass a Result or the path of a result file.")
    if switched_off():
        return Applied(result if isinstance(result, Result) else None)
    result, origin = (result, "the result") if isinstance(result, Result) else (load_result(result), os.fspath(result))
    if result.environment and result.environment.shared_gpu:
        check_winners(result, origin)  # refuses it, whatever its meaningless timings picked
    applied = _override(result, origin, warn_unused) if result.overrides_framework else _leave(result, origin)
    for name in _SILENT_GLUE:
        if not getattr(sys.modules.get(name), result.transport.glue_flag, True):
            logger.warning("%s was imported before apply() and did not find DeepEP. Call apply() first.", name)
    return applied


def _override(result: Result, origin: str, warn_unused: bool) -> Applied:
    check_winners(result, origin)
    installed, transport = find_deep_ep(result.backend), result.transport
    check_winners(result, origin, installed.release)
    if installed.release not in transport.releases:
        raise InputError(
            f"{origin}: is for {transport.buffer_title}, which the installed DeepEP ({installed.release}) "
            "lacks. Tune again with this installation."
        )
    policy = _FixedPolicy(result, origin, installed.release, warn_unused)
    hidden = result.workload.hidden if result.workload else 0
    return Applied(result, policy, transport.patch(transport, installed, policy, hidden))


def _leave(result: Result, origin: str) -> Applied:
    """Change no call. The framework still finds DeepEP as it does with winners, and may adopt `setup`'s buffer."""
    policy, patch, transport = OwnSettings(), None, result.transport
    with contextlib.suppress(RunError):  # whether it needs DeepEP is the framework's affair
        if not transport.plain and (installed := find_deep_ep(result.backend)).release in transport.releases:
            patch = transport.patch(transport, installed, policy)
    if is_first_rank():
        logger.info("%s has no confirmed winner, so the framework keeps its own settings", origin)
    return Applied(result, policy, patch)


def give_up_backend() -> DeepEPBackend | None:
    """Take `setup`'s DeepEP back end out of the state, so that neither the layer nor `shutdown` touches it again."""
    if not isinstance(backend := STATE.backend, DeepEPBackend):
        return None
    STATE.backend = STATE.settings = None
    return backend
