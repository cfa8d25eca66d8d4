"""`epautotune.apply`: makes the DeepEP calls of an unmodified framework use the winners."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from epautotune.cluster import channel
from epautotune.cluster.hardware import device_of, gpu_of
from epautotune.cluster.processes import IN_USE, is_first_rank, is_launcher, switched_off
from epautotune.errors import InputError, RunError
from epautotune.frameworks.watch import OwnSettings, watch
from epautotune.log import ensure_visible, logger
from epautotune.results.cache import digest_of
from epautotune.results.fit import check_winners
from epautotune.results.format import Result, load_result
from epautotune.space.settings import Op, Pair
from epautotune.state import STATE
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import BufferInfo, Call, Patch

# These decide at import whether DeepEP exists, and say nothing when they decide that it does not.
_SILENT_GLUE = ("megatron.core.transformer.moe.fused_a2a", "nemo_automodel.components.moe.megatron.fused_a2a")
_SIZES = ("num_nvl_bytes", "num_rdma_bytes", "num_qps_per_rank", "num_allocated_qps")  # that follow the winners
# A rank with no patch has gone on into DeepEP, which gives up after 100 s. A late rank can double this wait.
ARRIVAL_S = 30


class Applied:
    """Winners in force. `undo()`, calling it, or leaving its `with` block brings back what was in force before."""

    _in_force = False

    def __init__(self, result: Result | None, patches: list[Patch] | None = None) -> None:
        """Install the patches. With None for them the handle is inert, and `result` is None if no file was read."""
        self._result, self._patches, self._policy = result, patches or [], patches[0].policy if patches else None
        self._open = contextlib.ExitStack()
        if patches is None:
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

    def on_refusal(self, callback: Callable[[], object]) -> None:
        """Have `callback` called when a buffer is built that the winners do not fit."""
        if isinstance(self._policy, _FixedPolicy):
            self._policy.on_refusal = callback

    def _install(self) -> None:
        self._in_force = True
        for patch in self._patches:
            patch.install()
            self._open.callback(patch.remove)

    def _lift(self) -> None:
        self._in_force = False
        self._open.close()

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
            IN_USE.clear()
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


class _FixedPolicy(OwnSettings):
    """Gives a result's winners wherever they fit, and tells the user what became of them."""

    def __init__(self, result: Result, origin: str, release: str, warn_unused: bool) -> None:
        super().__init__()
        self._result, self._pair, self._origin, self._release = result, result.pair, origin, release
        self._warn_unused, self._used, self._refused = warn_unused, False, False
        self._name = "the stated settings" if result.kept_baseline or result.imported_from else "the winners"
        self._agreed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._usable = True  # on the buffer of the latest dispatch
        self._seen: dict[str, int] = {}  # what that buffer's first dispatch sent
        self._own_sms = 0  # what the framework would have given it, if that can be seen
        self.on_refusal: Callable[[], object] = lambda: None

    def agree_on_sizes(self, buffer: Any, call: Call) -> None:
        """Build a buffer of one size on all ranks, as DeepEP needs, also where they hold different winners."""
        sizes = {name: call[name] for name in _SIZES if call.get(name)}
        sizes, problem = _compare_winners(call.get("group"), self._pair, sizes)
        if problem:
            call.update(sizes)
            self._disagree(buffer, problem)

    def before_call(self, patch: Patch, op: Op, buffer: Any, call: Call) -> None:
        if call.get("handle") is None:
            if buffer not in self._agreed:
                super().before_call(patch, op, buffer, call)
                self._meet(patch, buffer, call)
            self._usable = self._agreed[buffer]

    def _meet(self, patch: Patch, buffer: Any, call: Call) -> None:
        seen, own = patch.dispatch_of(buffer, call), tuple(patch.own_settings("dispatch", buffer, call).values())
        # A formula's count is no choice of the framework's, and may differ from host to host.
        by_formula = patch.transport.default_is_formula and own == patch.default(buffer, seen)
        self._own_sms = max((setting.num_sms for setting in own if setting and not by_formula), default=0)
        shape = {key: getattr(seen, key) for key in ("num_experts", "top_k", "num_tokens")}
        if seen.topk_idx is None:
            del shape["top_k"]
        self._seen, problem = _compare_winners(getattr(buffer, "group", None), self._pair, shape)
        self._agreed[buffer] = True
        if problem:
            self._disagree(buffer, problem)

    def _disagree(self, buffer: Any, problem: str) -> None:
        self._agreed[buffer], self._refused = False, True
        self.on_refusal()
        # A group's first rank may be the one with no patch, so each speaks.
        self._warn_once(f"the framework keeps its own settings: {problem}. Give every rank the same result.")

    def settings(self, info: BufferInfo) -> Pair | None:
        return self._pair if self._usable else None

    def room_for(self, info: BufferInfo) -> list[Pair]:
        try:
            self.admit(info._replace(hidden=0), self._pair)  # a new buffer's width is only a bound
        except InputError:  # which the first dispatch reports
            self.on_refusal()
            return []
        return [self._pair]

    def before_build(self, info: BufferInfo) -> None:
        if info.transport != self._result.transport:  # whose calls are not seen
            try:
                self.admit(info, self._pair)
            except InputError as error:
                self.passed_over(info._replace(rank=0 if is_first_rank() else 1), error, prepared=False)

    def admit(self, info: BufferInfo, pair: Pair) -> None:
        if info.transport != self._result.transport:
            raise InputError(
                f"{self._origin}: is for {self._result.transport.buffer_title}, and the framework builds "
                f'{info.transport.buffer_title}. Tune again with [deepep] backend = "{info.transport.name}".'
            )
        check_winners(self._result, self._origin, self._release, gpu_of(device_of(None)), info)

    def took_effect(self, info: BufferInfo) -> None:
        first, own_sms, self._used = not self._used, self._own_sms, True
        if info.rank == 0 and (work := self._result.workload):
            tuned = {key: getattr(work, key) for key in self._seen}
            if other := [f"{key} = {tuned[key]} (here {n})" for key, n in self._seen.items() if n != tuned[key]]:
                self._warn_once(f"{self._origin} was tuned for {', '.join(other)}, so other settings may be faster")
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
        self.on_refusal()
        if info.rank == 0:
            self._warn_once(f"the framework keeps its own settings: {error}")

    @property
    def turned_away(self) -> bool:
        return self._refused and not self._used

    def warn_if_unused(self) -> None:
        if self._warn_unused and not (self._used or self._refused or IN_USE or is_launcher()):
            logger.warning(
                "%s of %s never took effect in this process: it made no normal-mode dispatch on %s. "
                "Check that the framework has DeepEP switched on, and that it runs the model in this process",
                *(self._name, self._origin, self._result.transport.buffer_title),
            )


def _compare_winners(group: Any, pair: Pair, numbers: dict[str, int]) -> tuple[dict[str, int], str]:
    """Return the largest of each number over the group, and why its ranks cannot use the pair, if they cannot.

    It goes through the job's store, with no tensor op. Every rank that takes part gets a reason, or none does.
    """
    # An MPI communicator, or a group made apart from the default one, has no store that we can reach.
    members = list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))
    if len(members) < 2:
        return numbers, ""
    store = dist.PrefixStore("winners", channel.job_store())
    try:
        with channel.open_channel(store, dist.get_rank(), members=members, arrival_s=ARRIVAL_S) as ranks:
            digests, offers = zip(*ranks.all_gather([digest_of(pair), numbers]), strict=True)
    except RunError as error:
        return numbers, f"not all ranks showed their winners ({str(error).partition('. ')[0]})"
    largest = {name: max(offer.get(name, 0) for offer in offers) for offer in offers for name in offer}
    others = [rank for rank, digest in zip(members, digests, strict=True) if digest != digests[0]]
    return largest, f"ranks {members[0]} and {others[0]} hold different winners" if others else ""


def apply(result: Result | str | os.PathLike[str], *, warn_unused: bool = True) -> Applied:
    """Make this process's normal-mode DeepEP calls use the winners, whatever settings their caller passes.

    Call it on every rank, before the framework is imported or at least before it builds its buffer. It needs neither
    torch.distributed nor a GPU. `warn_unused=False` is for a process that may rightly make no DeepEP call.
    With no confirmed winner, on a buffer that the winners do not fit, or with EPAUTOTUNE_DISABLE set, the framework
    keeps its own settings. The result of this process's `setup` is guarded by the job's steps, as under `enable`.
    """
    ensure_visible()
    if not isinstance(result, Result | str | os.PathLike):
        raise InputError(f"apply() cannot use a {type(result).__name__}. Pass a Result or the path of a result file.")
    if switched_off():
        return Applied(result if isinstance(result, Result) else None)
    result, origin = (result, "the result") if isinstance(result, Result) else (load_result(result), os.fspath(result))
    if result.environment and result.environment.shared_gpu:
        check_winners(result, origin)  # refuses it, whatever its meaningless timings picked
    applied = _guard(result, warn_unused) or (
        _override(result, origin, warn_unused) if result.overrides_framework else _leave(result, origin)
    )
    for name in _SILENT_GLUE if result.transport.releases else ():
        if not getattr(sys.modules.get(name), result.transport.patch.glue_flag, True):
            logger.warning("%s was imported before apply() and did not find DeepEP. Call apply() first.", name)
    return applied


def _guard(result: Result, warn_unused: bool) -> Applied | None:
    config, work = STATE.config, result.workload
    if result is not STATE.result or not (config and work) or result.source in ("file", "default"):
        return None
    if config.deepep.search.objective != "step" or result.transport.plain:
        return None
    config = config.with_deepep(num_tokens=work.num_tokens)
    return Applied(result, watch(find_deep_ep(result.backend), config, warn_unused, known=result))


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
    return Applied(result, [transport.patch(transport, installed, policy, hidden)])


def _leave(result: Result, origin: str) -> Applied:
    """Change no call. The framework still finds DeepEP as it does with winners, and `setup`'s buffer makes way."""
    patches, transport = [], result.transport
    with contextlib.suppress(RunError):  # whether it needs DeepEP is the framework's affair
        if not transport.plain and (installed := find_deep_ep(result.backend)).release in transport.releases:
            patches.append(transport.patch(transport, installed, OwnSettings()))
    if is_first_rank():
        logger.info("%s has no confirmed winner, so the framework keeps its own settings", origin)
    return Applied(result, patches)
