"""Trains a tiny language model on several CPU ranks, and prints nothing. It needs PyTorch.

    trainmeter run --inside -- torchrun --standalone --nproc-per-node 3 examples/ranks.py --slow-rank 1

A sleep stands in for the work of a large model, so that this runs on any laptop.
"""

import argparse
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY = 256
BATCH = 8
STEPS = 100
WORK_S = 0.08


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on several ranks, one of which may be slow.")
    parser.add_argument("--slow-rank", type=int, help="this rank takes 25%% longer")
    slow_rank = parser.parse_args().slow_rank

    distributed.init_process_group("gloo")
    texts = TensorDataset(torch.randint(VOCABULARY, (STEPS * BATCH * distributed.get_world_size(), 64)))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)))
    optimizer = torch.optim.AdamW(model.parameters())
    for (tokens,) in DataLoader(texts, BATCH, sampler=DistributedSampler(texts)):
        time.sleep(WORK_S * (1.25 if distributed.get_rank() == slow_rank else 1))
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.barrier()
    distributed.destroy_process_group()
    # Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
    time.sleep(0.2)


if __name__ == "__main__":
    main()
