"""Finding steps in a job. Each case is one process, whose clock moves only when the job says so."""

import re
import textwrap

import pytest

from epautotune.compare.clock import STEPS_FILE
from tests.support.command import finish, start_python

PRELUDE = """
import contextlib, os, time, torch
from epautotune.compare.clock import start

now, capturing = 0.0, False
time.perf_counter = lambda: now

def work(seconds):
    global now
    now += seconds

def sgd(kind=torch.optim.SGD):
    return kind([torch.zeros(1, requires_grad=True)])

class Graph:
    def __init__(self, seconds, captured=lambda: None):
        global capturing
        self.capture_begin()
        self.seconds, capturing, torch.cuda.is_initialized = seconds, True, lambda: True
        captured()
        capturing, torch.cuda.is_initialized = False, lambda: False

    def capture_begin(self):
        pass

    def replay(self):
        work(self.seconds)

torch.cuda.CUDAGraph, torch.cuda.is_current_stream_capturing = Graph, lambda: capturing
start(os.getcwd())
"""
CASES = {
    "a chain, after a step while loading": """
        sgd().step()
        chain = sgd(), sgd()
        for _ in range(9):
            work(6)
            for one in chain:
                one.step()
    """,
    "a subclass that calls its parent": """
        class Mine(torch.optim.SGD):
            def step(self):
                super().step()
        parent, mine = sgd(), sgd(Mine)
        for _ in range(9):
            work(6)
            mine.step()
    """,
    "a whole step in a graph, after eager steps": """
        optimizer = sgd()
        for _ in range(5):
            work(50)
            optimizer.step()
        graph = Graph(6, optimizer.step)
        for _ in range(9):
            graph.replay()
    """,
    "a graph and no optimizer": """
        graph = Graph(6)
        for _ in range(9):
            graph.replay()
    """,
    "graphs of micro-batches": """
        optimizer, graph = sgd(), Graph(2)
        for _ in range(9):
            for _ in range(3):
                graph.replay()
            optimizer.step()
    """,
    "graphs of micro-batches and of the optimizer": """
        optimizer = sgd()
        batch, update = Graph(2), Graph(0, optimizer.step)
        for _ in range(9):
            for graph in (batch, batch, batch, update):
                graph.replay()
    """,
    "a job that marks its steps": """
        import epautotune
        optimizer = sgd()
        for _ in range(9):
            for _ in range(2):
                work(3)
                optimizer.step()
            epautotune.step()
    """,
    "only steps after the switch's choice": """
        import epautotune.hook
        optimizer = sgd()
        epautotune.hook.metrics = lambda: {"epautotune/step_choice": "comparing" if step < 5 else "final"}
        for step in range(13):
            work(50 if step < 5 else 6)
            optimizer.step()
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_each_step_is_timed_once(tmp_path, name):
    finish(start_python("-c", PRELUDE + textwrap.dedent(CASES[name]), cwd=tmp_path))
    counted = re.split(r"(?m)^[a-z].*", (tmp_path / STEPS_FILE).read_text())[-1].split()  # a word discards the rest
    assert counted in (["6.0"] * 7, ["6.0"] * 8)
