#!/usr/bin/env python3
"""Checks trainmeter against nvidia-smi and a job's own clock, on a real GPU.

    tests/real-gpu.py [--binary target/release/trainmeter] [--seconds 60]

It needs that binary, PyTorch and nvidia-smi, and a GPU that nobody else uses. It trains for a
minute under trainmeter, then briefly with `--inside`, and lets a job hang on the GPU. Then it measures the
overhead in short runs, wrapped and bare in turn.
It exits with 1 if a figure is out of bounds or missing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, WIDTH = 8, 4096
OVERHEAD_PAIRS = 4
# Student's t at 97.5% for one degree of freedom fewer than there are pairs.
T_QUANTILE = 3.182
QUERIES = [
    "uuid",
    "name",
    "driver_version",
    "power.draw",
    "utilization.gpu",
    "memory.used",
    "temperature.gpu",
    "clocks.sm",
    "index",
]


def train(seconds, device):
    """The job. It prints when each of its steps ended."""
    import torch

    width, batch = (WIDTH, 8192) if device == "cuda" else (256, 256)
    dtype = torch.bfloat16 if device == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
    layers = [layer for _ in range(LAYERS) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(batch, width, device=device, dtype=dtype)
    ends, deadline = [], time.time() + seconds
    with open(os.environ.get("TRAINMETER_EVENTS", os.devnull), "a", buffering=1) as events:
        while time.time() < deadline:
            optimizer.zero_grad()
            loss = (model(inputs) - inputs).square().mean()
            loss.backward()
            optimizer.step()
            event = {"step": len(ends) + 1, "tokens": batch, "loss": loss.item()}
            ends.append(time.time())
            print(json.dumps(event), file=events)
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}" if device == "cuda" else None
    print(json.dumps({"ends": ends, "batch": batch, "uuid": uuid}))


def train_silently(seconds, device):
    """A job for `--inside`. It times its optimizer in its first half, and in the second runs ahead of the GPU."""
    import torch

    width, length = (WIDTH, 1024) if device == "cuda" else (256, 64)
    torch.manual_seed(1)
    layers = [torch.nn.Linear(width, width) for _ in range(LAYERS)]
    model = torch.nn.Sequential(torch.nn.Embedding(64, width), *layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(64, (length,))
    loader = torch.utils.data.DataLoader([tokens] * 10**6, 4, pin_memory=device == "cuda")

    def now():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.time()

    ends, optimizer_s, deadline = [], [], time.time() + seconds
    for batch in loader:
        model(batch.to(device, non_blocking=True)).square().mean().backward()
        began = now() if time.time() < deadline - seconds / 2 else None
        optimizer.step()
        if began:
            optimizer_s.append(now() - began)
        optimizer.zero_grad()
        ends.append(time.time())
        if ends[-1] > deadline:
            break
    print(json.dumps({"ends": ends, "batch": batch.numel(), "optimizer_s": statistics.median(optimizer_s)}))


def hang(device):
    """Waits for a kernel that does not end for a minute, as a rank does for a collective."""
    import torch

    if device == "cuda":
        torch.cuda._sleep(10**11)
        torch.ones(1, device=device).item()
    else:
        time.sleep(60)


def run_job(arguments, seconds, wrapper=(), kind="events"):
    job = [sys.executable, __file__, "--job", kind, "--seconds", str(seconds), "--device", arguments.device]
    # The job picks its GPU out of the agent's sight, so that the agent has to find out which it is.
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = ["env", f"CUDA_VISIBLE_DEVICES={first_visible}", *job]
    return json.loads(subprocess.run([*wrapper, *job], stdout=subprocess.PIPE, check=True).stdout)


def steps_per_s(ends, warmup):
    return (len(ends) - warmup) / (ends[-1] - ends[warmup - 1])


def measure(arguments, store):
    """Trains under trainmeter while nvidia-smi watches. Returns all three accounts."""
    query = ["nvidia-smi", f"--query-gpu={','.join(QUERIES)}", "--format=csv,noheader,nounits", "-lms", "200"]
    with tempfile.TemporaryFile("w+") as log:
        watcher = subprocess.Popen(query, stdout=log)
        try:
            flags = ["--store", store, "--run-id", "check", "--parameters", str(LAYERS * WIDTH**2)]
            job = run_job(arguments, arguments.seconds, [arguments.binary, "run", *flags, "--"])
        finally:
            watcher.terminate()
            watcher.wait()
        log.seek(0)
        rows = [line.strip().split(", ") for line in log]
    rows = [dict(zip(QUERIES, row, strict=True)) for row in rows if len(row) == len(QUERIES)]
    if not rows:
        sys.exit("nvidia-smi printed no readings")
    rows = [row for row in rows if row["uuid"] == (job["uuid"] or rows[0]["uuid"])]
    return job, rows, json.loads(Path(store, "check/result/result.json").read_text())


def comparisons(job, rows, result):
    """Each figure: its name, ours, theirs, and how far apart they may be."""
    gpu = next((gpu for gpu in result["gpus"] if gpu["uuid"] == rows[0]["uuid"]), {})

    def smi(query, combine=statistics.fmean):
        values = [float(row[query]) for row in rows if row[query][0].isdigit()]
        return combine(values) if values else float("nan")

    own_rate = job["batch"] * steps_per_s(job["ends"], max(result["steps"]["warmup"] or 0, 1))
    watts, memory_bytes = smi("power.draw"), smi("memory.used", max) * 2**20
    times_heat = int(rows[0]["driver_version"].split(".")[0]) >= 575
    return [
        ("name", gpu.get("name"), rows[0]["name"], None),
        ("index", gpu.get("index"), int(rows[0]["index"]), None),
        ("Xids are watched", gpu.get("xids"), [], None),
        ("taken for shared", gpu.get("shared", False), False, None),
        ("impossible readings", gpu.get("readings_left_out"), None, None),
        ("GPUs of the job", [gpu["uuid"] for gpu in result["gpus"]], [rows[0]["uuid"]], None),
        ("heat is timed", gpu.get("throttle_sw_thermal_s") is not None, times_heat, None),
        ("driver", gpu.get("driver_version"), rows[0]["driver_version"], None),
        ("tokens/s", next((entry["steady"] for entry in result["throughput"]), None), own_rate, 0.01 * own_rate),
        ("mean utilisation, %", gpu.get("utilization_pct_mean"), smi("utilization.gpu"), 5),
        ("mean power, W", gpu.get("power_w_mean"), watts, 0.05 * watts),
        ("energy, J", gpu.get("energy_j"), watts * result["duration_s"], 0.1 * watts * result["duration_s"]),
        ("peak memory, bytes", gpu.get("memory_used_bytes_max"), memory_bytes, 0.02 * memory_bytes),
        ("peak temperature, C", gpu.get("temperature_c_max"), smi("temperature.gpu", max), 3),
        ("mean SM clock, MHz", gpu.get("sm_clock_mhz_mean"), smi("clocks.sm"), 0.05 * smi("clocks.sm")),
    ]


def inside_comparisons(arguments, store, uuid):
    def result(run):
        return json.loads(Path(store, run, "result/result.json").read_text())

    run = [arguments.binary, "run", "--store", store, "--run-id"]
    job = run_job(arguments, arguments.seconds / 3, [*run, "inside", "--inside", "--"], "silent")
    inside = result("inside")
    own_rate = steps_per_s(job["ends"], max(inside["steps"]["warmup"] or 0, 1))
    parts, (rank, *_) = inside.get("breakdown", {}), inside.get("ranks", [{}])
    tokens = next((entry["steady"] for entry in inside["throughput"] if entry["unit"] == "tokens/s"), None)
    # These two are means of all steps, the slow first ones too.
    step_s, optimizer_s = 1 / steps_per_s(job["ends"], 1), job["optimizer_s"]
    hung = [sys.executable, __file__, "--job", "hang", "--device", arguments.device]
    subprocess.run([*run, "hung", "--hang-after", "12s", "--on-hang", "terminate", "--", *hung], check=False)
    told = " ".join(finding["message"] for finding in result("hung")["findings"] if finding["kind"] == "hang")
    return [
        ("inside: its fault", inside["missing"].get("inside"), None, None),
        ("inside: tokens/s", tokens, job["batch"] * own_rate, 0.02 * job["batch"] * own_rate),
        ("inside: a step, s", sum(parts.values()) if parts else None, step_s, 0.05 * step_s),
        ("inside: optimizer, s", parts.get("optimizer_s"), optimizer_s, 0.25 * optimizer_s),
        ("inside: GPU", rank.get("gpu") if uuid else None, uuid, None),
        ("a hang's stack", "is in hang (real-gpu.py" in told, True, None),
    ]


def overhead_pct(arguments, store, flags=(), kind="events"):
    """How much slower the wrapped job is, and the half-width of that figure's 95% interval."""

    def speed(wrapped):
        wrapper = [arguments.binary, "run", "--quiet", "--store", store, *flags, "--"] if wrapped else []
        ends = run_job(arguments, arguments.seconds / 5, wrapper, kind)["ends"]
        return steps_per_s(ends, len(ends) // 5 + 1)

    slowdowns = []
    for pair in range(OVERHEAD_PAIRS):
        # The order alternates, so that a GPU that is warming up favours neither.
        speeds = {wrapped: speed(wrapped) for wrapped in (pair % 2 == 0, pair % 2 == 1)}
        slowdowns.append(100 * (1 - speeds[True] / speeds[False]))
    return statistics.fmean(slowdowns), T_QUANTILE * statistics.stdev(slowdowns) / OVERHEAD_PAIRS**0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", default=str(Path(__file__).parents[1] / "target/release/trainmeter"))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries this script out, on stand-ins"
    )
    parser.add_argument("--store", help="a new folder in which to keep the runs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job == "hang":
        return hang(arguments.device)
    if arguments.job:
        return (train if arguments.job == "events" else train_silently)(arguments.seconds, arguments.device)

    verdicts = []

    def judge(name, is_right, figures):
        verdicts.append(is_right)
        print(f"{'ok' if is_right else 'WRONG':5} {name:20} {figures}", flush=True)

    def compare(rows):
        for name, ours, theirs, allowed in rows:
            is_right = ours == theirs if allowed is None else ours is not None and abs(ours - theirs) <= allowed
            judge(name, is_right, f"trainmeter {ours}, reference {theirs}")

    with tempfile.TemporaryDirectory() as scratch:
        store = arguments.store or scratch
        job, rows, result = measure(arguments, store)
        compare(comparisons(job, rows, result))
        compare(inside_comparisons(arguments, store, job["uuid"]))
        for name, flags, kind in [("overhead, %", [], "events"), ("overhead inside, %", ["--inside"], "silent")]:
            slowdown, margin = overhead_pct(arguments, store, flags, kind)
            judge(name, slowdown - margin <= 0.5, f"{slowdown:.2f} +/- {margin:.2f}, allowed 0.5")
    print(
        "with no reference to compare:",
        json.dumps({key: result[key] for key in ("efficiency", "gpus", "missing")}, indent=1),
    )
    if arguments.device != "cuda":
        print("this ran on a CPU and says nothing about a real GPU")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
