"""Python objects that travel through graphs as tickets: one-element CPU tensors that name an entry of a table."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from epautotune.errors import RunError
from epautotune.state import STATE

_serial = itertools.count(1)


def issue(entry: object) -> Tensor:
    """The entry lives as long as the ticket's storage, which checkpointing and compiled graphs keep under new tensors.

    Freeing it in the backward pass instead would leak under no_grad and break retain_graph.
    """
    key = next(_serial)
    ticket = torch.tensor([key], device="cpu")
    STATE.handles[key] = entry
    weakref.finalize(ticket.untyped_storage(), STATE.handles.pop, key, None)
    return ticket


def look_up(ticket: Tensor, consume: bool = False) -> Any:
    key = int(ticket.numpy()[0])
    if key not in STATE.handles:
        raise RunError(
            "this handle is no longer live. Wait on a combine only once, finish the backward pass before shutdown(), "
            "and let hooks that offload saved tensors pass CPU tensors through uncopied."
        )
    return STATE.handles.pop(key) if consume else STATE.handles[key]
