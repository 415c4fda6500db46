"""Training on CPUs that prints nothing, alone or under torchrun or mpirun, with a fault on one rank if asked.

Most of a step is a sleep, so that a busy machine does not make one rank slower than the others.
Each rank leaves its losses, its clock and its count of tokens in `own-RANK.json`.
"""

import argparse
import contextlib
import ctypes
import datetime
import gc
import json
import os
import random
import sys
import time

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--step-s", type=float, default=0.05)
parser.add_argument("--rank", type=int, default=0, help="the one with the fault")
parser.add_argument("--at", type=int, default=12, help="the step of a crash or a hang")
parser.add_argument("--timeout-s", type=float, default=1800)
parser.add_argument("words", nargs="*", help="the fault, and how to train")
options = parser.parse_args()
words = set(options.words)
BATCH, VOCABULARY = 4, 64

rank, size = (int(os.environ.get(f"OMPI_COMM_WORLD_{name}", -1)) for name in ("RANK", "SIZE"))
timeout = datetime.timedelta(seconds=options.timeout_s)
if "MASTER_ADDR" in os.environ:
    distributed.init_process_group("gloo", timeout=timeout)
elif rank >= 0 or "RANK" in os.environ:
    rank, size = (rank, size) if rank >= 0 else (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=size)
rank, size = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
faults = words if rank == options.rank else set()
torch.set_num_threads(1)
torch.manual_seed(1)
rng = random.Random(rank)


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 25 * BATCH * size

    def __getitem__(self, index):
        if "starved" in faults:
            time.sleep(options.step_s / 2 / BATCH)
        # Each rank's are of another length, so that no rank's count can stand for the job's.
        return (torch.arange(16 + 8 * rank) * (index + 1)) % VOCABULARY


def read_next_shard():
    while "polls" in words:
        time.sleep(0.01)
    while "spins" in words:
        pass
    time.sleep(3600)


def misbehave(step):
    if step == options.at:
        if "oom" in faults:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        if "error" in faults:
            raise ValueError("a label is out of range")
        if "segfault" in faults:
            ctypes.string_at(0)
        if "hang" in faults:
            read_next_shard()
    if "gc" in words and step % 6 == 2 * rank:
        gc.collect()
    factor = 1.2 if "slow" in faults else rng.uniform(0.4, 1.6) if "uneven" in words else 1
    time.sleep(factor * options.step_s / passes)


def loader():
    sampler = DistributedSampler(Texts(), shuffle=False) if size > 1 and "unsharded" not in words else None
    return DataLoader(Texts(), BATCH, sampler=sampler, num_workers=int("workers" in words))


def endless(batches):
    while True:
        yield from batches


model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 16), torch.nn.Linear(16, VOCABULARY))
layers = list(model)
if "fsdp" in words:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
elif "deepspeed" in words:
    import deepspeed

    # Its faster all-reduce for CPUs would have to be compiled.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    halves = [{"params": list(layer.parameters())} for layer in layers]
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "zero_optimization": {"stage": 2},
        "zero_allow_untested_optimizer": True,
    }
    model, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(halves), config=config)
elif size > 1 and "unwrapped" not in words:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizers = [torch.optim.Adam(part.parameters()) for part in (layers if "optimizers" in words else [model])]
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**112, growth_factor=4, growth_interval=3, enabled="scaler" in words)
passes = 3 if "accumulate" in words else 1


def backward(tokens):
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    model.backward(loss) if "deepspeed" in words else scaler.scale(1e6 * loss if "scaler" in words else loss).backward()
    return loss


def update():
    if "deepspeed" in words:
        return model.step()
    for optimizer in optimizers:
        scaler.step(optimizer) if "scaler" in words else optimizer.step()
        optimizer.zero_grad()


if "compile" in words:
    backward, update = (torch.compile(function, backend="aot_eager") for function in (backward, update))

own, batches, validation = {"ends": [], "tokens": [], "losses": [], "scales": []}, endless(loader()), loader()
for step in range(1, options.steps + 1):
    count = 0
    for turn in range(passes):
        tokens = next(batches)
        count += tokens.numel()
        misbehave(step)
        with model.no_sync() if size > 1 and turn < passes - 1 else contextlib.nullcontext():
            loss = backward(tokens)
    update()
    scaler.update()
    own["scales"].append(scaler.get_scale())
    own["ends"].append(time.time())
    own["tokens"].append(count)
    own["losses"].append(loss.item().hex())
    if "evaluate" in words and step % 20 == 0:
        for _ in validation:
            time.sleep(0.02)
    if "save" in words and step % 20 == 10:
        torch.save(torch.zeros(1 << 22), f"weights-{rank}.pt")

own["local_rank"] = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", rank))
own["modules"] = sorted(sys.modules)
if "compile" in words:
    counters = torch._dynamo.utils.counters
    own["graphs"] = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
with open(f"own-{rank}.json", "w") as file:
    json.dump(own, file)
if size > 1:
    distributed.barrier()
    distributed.destroy_process_group()
    # Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
    time.sleep(0.2)
