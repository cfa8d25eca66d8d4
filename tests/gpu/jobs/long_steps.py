"""Our layer in steps that are mostly a kernel which the host does not wait for, timed by the job's own events too."""

import itertools
import statistics
import sys

import torch

import epautotune
from tests.cudasim.device.streams import host_syncs
from tests.gpu.jobs import fit, joined, report

starts, waits_so_far = [], []


def begin_step():
    waits_so_far.append(len(host_syncs))
    starts.append(torch.cuda.Event(enable_timing=True))
    starts[-1].record()


with joined():
    epautotune.setup(sys.argv[1])
    layer = epautotune.MoE().to("cuda", torch.bfloat16)
    fit(layer, layer, begin_step)
    torch.cuda.synchronize()
    own_step_s = statistics.median(a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(starts[-8:]))
    report(own_step_s=own_step_s, host_waits=[b - a for a, b in itertools.pairwise(waits_so_far)])
