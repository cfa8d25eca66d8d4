"""A job that takes a few eager steps, then captures a dispatch and combine in a CUDA graph and replays it."""

import sys

import torch

import epautotune
from tests.gpu.jobs import joined, report
from tests.gpu.jobs.round_trip import RoundTrip, whole_numbers

with joined():
    trip, x, exact = RoundTrip(sys.argv[1]), whole_numbers(), []
    for _ in range(3):
        trip(x, static=True)
        epautotune.step()
    before, graph = epautotune.metrics()["epautotune/step_choice"], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog thread queries events
        y = trip(x, static=True)
    for _ in range(3):
        x.copy_(whole_numbers())
        graph.replay()
        exact += [torch.equal(y, x * trip.copies), torch.equal(trip(x, static=True), x * trip.copies)]
        epautotune.step()
    report(exact=exact, choice_before=before)
