"""Data-parallel training on CPUs, under mpirun, torchrun or Ray Train, that goes on from its checkpoint.

It works in a folder that all pods share. Rank 0 leaves the times of its steps there, in a file for each start.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

BATCH, STEP_S, FAULT_STEP = 4, 0.1, 55


def read_next_shard():
    time.sleep(3600)


def join(first):
    import torch.distributed as distributed

    if "OMPI_COMM_WORLD_RANK" in os.environ:
        place = {
            key: int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for key, name in [("rank", "RANK"), ("world_size", "SIZE")]
        }
        distributed.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous-{first}", **place)
    elif not distributed.is_initialized():
        distributed.init_process_group("gloo")
    return distributed.get_rank(), distributed.get_world_size()


def train(options):
    import torch

    os.chdir(options["folder"])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    words, checkpoint, clock = options["words"], Path("checkpoint"), Path(f"clock-{time.time_ns()}")
    first = int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1
    rank, size = join(first)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    Path(f"environment-{rank}").write_text(json.dumps(dict(os.environ)))
    batches = torch.utils.data.DataLoader(torch.ones(BATCH * options["steps"], 8), BATCH)
    for step, batch in zip(range(first, options["steps"] + 1), batches, strict=False):
        if (rank, step, first) == (1, FAULT_STEP, 1):
            Path("halfway").touch()
            if "hangs" in words:
                read_next_shard()
            if "dies" in words:
                os.kill(os.getpid(), signal.SIGKILL)
            if "raises" in words:
                raise ValueError("a label is out of range")
        time.sleep(STEP_S)
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if "reports" in words:
            with open(os.environ["TRAINMETER_EVENTS"], "a") as events:
                print(json.dumps({"step": step, "samples": BATCH * size}), file=events)
        if rank == 0:
            with clock.open("a") as file:
                print(time.time(), file=file)
            if "prints" in words:
                print(f"step {step} loss {loss.item():.4f}")
            if step % 10 == 0:
                Path("saving").write_text(str(step))
                Path("saving").replace(checkpoint)
    torch.distributed.barrier()
    # Gloo's threads may still be letting go of tensors, which aborts a Python that has begun to exit.
    time.sleep(0.2)


def main(folder, steps, *words):
    options = {"folder": folder, "steps": int(steps), "words": words}
    if "ray" not in words:
        return train(options)
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
    TorchTrainer(
        train, train_loop_config=options, scaling_config=scaling, run_config=RunConfig(storage_path=folder)
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
