"""One all-reduce over NCCL."""

import torch
import torch.distributed as dist

from tests.gpu.jobs import joined, report

with joined():
    total = torch.full((1,), dist.get_rank() + 1.0, device="cuda")
    dist.all_reduce(total)
    report(total=total.item(), uuid=str(torch.cuda.get_device_properties(total.device).uuid))
