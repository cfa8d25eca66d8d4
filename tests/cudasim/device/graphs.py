"""CUDA graphs. A capture notes each kernel with its tensors, and a replay runs it again into the same results."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves

from tests.cudasim.device import streams


def kernel(function):
    """Make `function` one node of the graph that is being captured, if there is one."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        graph = streams.capture
        if graph is None or graph.in_node:
            return function(*args, **kwargs)
        graph.in_node = True
        try:
            results = function(*args, **kwargs)
        finally:
            graph.in_node = False
        graph.nodes.append((functools.partial(function, *args, **kwargs), results))
        return results

    return call


class CUDAGraph:
    def __init__(self):
        self.nodes, self.in_node = [], False

    @torch.no_grad()
    def replay(self):
        for run, results in self.nodes:
            for old, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                if hasattr(old, "on_host") and old.data_ptr() != new.data_ptr():
                    old.on_host.copy_(new.on_host)
            streams.wait_for(streams.launched)  # the waits between the streams were checked in the capture


@contextlib.contextmanager
def capturing(graph, capture_error_mode="global"):
    streams.synchronize()
    streams.capture = graph
    try:
        yield
    finally:
        streams.capture = None
