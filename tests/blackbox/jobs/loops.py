"""Training loops that use their loaders in unusual ways. The argument names one.

Each leaves the samples that it has trained on in each step, and the steps' ends, in `NAME.json`.
"""

import gc
import itertools
import json
import queue
import random
import sys
import threading
import time
import weakref

import torch
from torch.utils.data import DataLoader, TensorDataset

model = torch.nn.Embedding(50, 4)
optimizer = torch.optim.SGD(model.parameters())
own = {"ends": [], "samples": []}


def batches(size, count=1000):
    return iter(DataLoader(TensorDataset(torch.randint(50, (count, 32))), size))


def step(tokens, samples=None):
    model(tokens).sum().backward()
    time.sleep(0.015)
    optimizer.step()
    own["ends"].append(time.time())
    own["samples"].append(len(tokens) if samples is None else samples)


def reused():
    for (tokens,) in batches(8, 400):
        step(tokens[:, :16])
        step(tokens[:, 16:], 0)


def mixed():
    rng, sources = random.Random(0), [batches(4), batches(32)]
    for _ in range(100):
        step(*next(sources[rng.random() < 0.2]))


def short_epochs():
    loader = DataLoader(TensorDataset(torch.randint(50, (17, 32))), 8)
    for _ in range(33):
        for (tokens,) in loader:
            step(tokens)


def read_ahead():
    """As Accelerate does, with an evaluation after each short epoch."""
    loader, validation = (DataLoader(TensorDataset(torch.randint(50, (40, 32))), 8) for _ in range(2))
    for _ in range(20):
        for (tokens,), _ in itertools.pairwise(itertools.chain(loader, [None])):
            step(tokens)
        list(validation)


def validated():
    validation = batches(8)
    for (tokens,) in batches(8, 800):
        step(tokens)
        with torch.no_grad():
            model(*next(validation))


def ambiguous():
    for _, (tokens,) in zip(batches(8), batches(8, 160), strict=False):
        step(tokens)


def prefetched():
    ready, source = queue.Queue(), batches(8)

    def fill():
        for _ in range(50):
            time.sleep(0.04)
            ready.put(next(source))

    threading.Thread(target=fill).start()
    for _ in range(50):
        step(*ready.get())


def unharmed():
    @torch.jit.script
    def scripted(loss: torch.Tensor):
        torch.autograd.backward([loss])

    dataset = TensorDataset(torch.randint(50, (8, 32)))
    for (tokens,) in DataLoader(dataset, 4):
        step(tokens)
    gone = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert gone() is None

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    @torch.compile(backend="eager", fullgraph=True)
    def summed(tensor):
        torch.distributed.all_reduce(tensor)
        return tensor + 1

    summed(torch.ones(2))
    torch.distributed.destroy_process_group()
    # Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
    time.sleep(0.2)


globals()[sys.argv[1]]()
with open(f"{sys.argv[1]}.json", "w") as file:
    json.dump(own, file)
