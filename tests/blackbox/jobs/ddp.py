"""Data-parallel training on CPUs, under torchrun or mpirun. Every rank draws the same bar."""

import os
import sys
import time

import torch
import torch.distributed as distributed
from clock import Clock
from tqdm import tqdm

if "OMPI_COMM_WORLD_RANK" in os.environ:
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=size)
else:
    distributed.init_process_group("gloo")

torch.set_num_threads(1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(768, 768))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
clock = Clock()
for step in tqdm(range(300), desc="train"):
    if step == 40 and "crash" in sys.argv:
        raise RuntimeError("CUDA out of memory")
    optimizer.zero_grad()
    for _ in range(4 if "slow" in sys.argv else 1):
        model(torch.randn(256, 768)).square().mean().backward()
    optimizer.step()
    clock.step()
clock.save()
distributed.destroy_process_group()
# Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
time.sleep(0.2)
