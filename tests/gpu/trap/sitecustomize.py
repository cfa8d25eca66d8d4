"""Makes a failed device assertion kill the CUDA context of a tuning child that dispatches with a chunk of 16."""

import sys

if "workers.child" in " ".join(sys.orig_argv):
    import torch

    from epautotune.measure.probe import Probe

    run = Probe.run

    def trapping(self, setting, *args, **kwargs):
        if (setting.op, setting.nvl_chunk) == ("dispatch", 16):
            torch._assert_async(torch.zeros(1, device="cuda"))
        return run(self, setting, *args, **kwargs)

    Probe.run = trapping
