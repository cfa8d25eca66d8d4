"""The lead asks every rank the same question and gets one verdict. The other ranks only follow."""

from collections.abc import Sequence
from typing import NamedTuple

from epautotune.cluster.channel import Channel
from epautotune.workers.runners import Executor
from epautotune.workers.worker import Message

# One rank's failure makes its peers fail too. Kinds that cannot be such an echo come first.
_ORIGINAL_KINDS = ("input", "busy", "oom", "killed")


class Failure(NamedTuple):
    kind: str  # a trial's status, or one that is no candidate's fault: input, busy, oom, late
    cause: str
    output: str = ""  # the child's last


class Crew:
    def __init__(self, channel: Channel, executor: Executor) -> None:
        self._channel, self._executor = channel, executor

    def ask(self, request: Message) -> list[Message] | Failure:
        """On the lead: every member's reply, or the failure behind them."""
        self._channel.broadcast(request)
        replies = self._channel.gather(self._executor.run(request, self._channel))
        return _root_failure(replies, self._channel.members) or replies

    def dismiss(self) -> None:
        self._channel.broadcast(None)

    def follow(self) -> None:
        """On the other ranks, until the lead dismisses them."""
        while (request := self._channel.broadcast()) is not None:
            self._channel.gather(self._executor.run(request, self._channel))


def _root_failure(replies: Sequence[Message], ranks: Sequence[int]) -> Failure | None:
    failed = [(reply, rank) for reply, rank in zip(replies, ranks, strict=True) if "failure" in reply]
    if not failed:
        return None

    def precedence(item: tuple[Message, int]) -> tuple[bool, float]:
        reply, _ = item
        return reply["failure"] not in _ORIGINAL_KINDS, reply.get("place", float("inf"))

    reply, rank = min(failed, key=precedence)
    # A hang stops every rank alike, so the first to notice is not the culprit.
    cause = reply["cause"] if reply["failure"] in ("hang", "late", "input") else f"on rank {rank}, {reply['cause']}"
    return Failure(reply["failure"], cause, reply.get("output", ""))
