"""Trains a small network on CPUs for as long as it is let, to try out `sweep`. It needs PyTorch, and prints nothing.

    trainmeter sweep --inside --until 3% -p bs=32,128 -p workers=0,2 -- \\
        python3 examples/tune.py --bs {bs} --workers {workers}

Sleeps stand in for a disk and for the work of a large model, so that this runs on any laptop.
"""

import argparse
import os
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

FEATURES = 64
READ_S = 0.0005
STEP_S = 0.02


class Samples:
    def __len__(self) -> int:
        return 100_000

    def __getitems__(self, indexes: list[int]) -> list[torch.Tensor]:
        time.sleep(READ_S * len(indexes))
        return list(torch.randn(len(indexes), FEATURES))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with a given batch size and number of loaders.")
    parser.add_argument("--bs", type=int, default=32, help="samples in a step of one rank")
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()

    torch.set_num_threads(1)
    model, sampler = nn.Linear(FEATURES, FEATURES), None
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(Samples())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Samples(), options.bs, sampler=sampler, num_workers=options.workers, drop_last=True):
        time.sleep(STEP_S)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if distributed.is_initialized():
        distributed.destroy_process_group()
        # Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
        time.sleep(0.2)


if __name__ == "__main__":
    main()
