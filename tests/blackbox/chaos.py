"""Seeded rounds of faults against the real binaries. It needs pyarrow, and a mount namespace of its own:

    unshare -rm PYTHON tests/blackbox/chaos.py [--rounds N] [--first-seed N] [--at-once N] [--azure]

In two rounds of three, one or two agents run a job that keeps a ledger of its own, while processes are killed,
connections cut, the store broken and disks filled. Then all is mended, and the store is held against the ledger.
The third is a round of races.py. A seed fixes the setup and the faults and their times, but not where the scheduler
has got to by then.
"""

import argparse
import contextlib
import datetime
import glob
import io
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
from backends import InAzure, InBucket, InDirectory
from harness import AGENT, Case, children, python, wait_for
from proxy import Proxy
from races import AzureRace, BucketRace, DirectoryRace

STEPS, STEP_S = 200, 0.01
JOB = python(f"""
    import os, sys, time
    ledger, events = open(sys.argv[1], "w", buffering=1), open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1)
    slowness, noise_lines = map(int, sys.argv[2:])
    for _ in range(noise_lines):
        print(" ".join(os.urandom(4).hex() for _ in range(1000)))
    for step in range(1, {STEPS} + 1):
        time.sleep({STEP_S} * slowness)
        events.write('{{"step": %d, "samples": 8}}\\n' % step)
        print(f"line {{step}}", "." * 80)
        print(step, time.time(), file=ledger)
""")
CHECKPOINT = "it/recovery/checkpoint.trainmeter.zst"
# After these, an agent's own records may be missing. After any other, none may.
LOSSY = {"kill recorder", "kill agent", "fill spool disk"}


def fields(message):
    """The (number, value) pairs of a protobuf message."""
    stream = io.BytesIO(message)

    def varint():
        value = shift = 0
        while (byte := stream.read(1)[0]) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    while stream.tell() < len(message):
        number, kind = divmod(varint(), 8)
        yield number, varint() if kind == 0 else stream.read(varint() if kind == 2 else {1: 8, 5: 4}[kind])


def column(message):
    """The numbers of a `Column` message."""
    parts = dict(fields(message))
    count, planes = parts.get(1, 0), parts.get(3, b"")
    whole, rest = divmod(parts.get(2, 0), 8)
    rest, last = rest and 1 << (rest - 1).bit_length(), int.from_bytes(planes[whole * count :], "little")
    for at in range(count):
        low = int.from_bytes(planes[at : whole * count : count], "little")
        yield low | (last >> at * rest) % (1 << rest) << 8 * whole


def instance_of(stored):
    return dict(fields(dict(fields(dict(fields(stored))[1]))[1]))[6]


def packed_records(packed):
    """The instance and the sequence number of each record in a `Packed` message."""
    instances = [instance_of(value) for number, value in fields(packed) if number == 1]
    heads, counts, _, _, steps, *_ = (column(value) for number, value in fields(packed) if number == 3)
    last = Counter()
    for head, count in zip(heads, counts, strict=True):
        for step in itertools.islice(steps, count):
            last[head] += step >> 1 ^ -(step & 1)
            yield instances[head], last[head]


def unix_s(text):
    return datetime.datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


class Round:
    def __init__(self, seed):
        super().__init__()
        self.random, self.done = random.Random(seed), []
        # A large run ends from its checkpoint, and a small one is folded once more. It lasts for a few seals.
        self.is_large = seed // 6 % 2
        self.slowness = 3 if self.is_large else 1

    def disk(self, name, size):
        (self.folder / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", self.folder / name], check=True)
        self.addCleanup(subprocess.run, ["umount", "-l", self.folder / name], check=True)

    def proxy(self, url=None):
        proxy = Proxy(url)
        self.addCleanup(proxy.close)
        return proxy

    def start_collector(self, index):
        self.collectors[index], self.ways[index].target = self.collector("--lease", "2s", env=self.store_env)

    def start_shipper(self):
        self.shipper = self.start(AGENT, "ship", "--follow", "--spool", "spool", *self.to, stderr=subprocess.DEVNULL)

    def begin(self):
        choose = self.random.choice
        self.disk("spool", "10m" if self.is_large else "2m")
        self.ways = [self.proxy() for _ in range(choose([1, 2]))]
        self.collectors, self.to = {}, ["--collector", ",".join(way.url for way in self.ways)]
        for index in range(len(self.ways)):
            self.start_collector(index)
        self.has_sidecar, count = choose([True, False]), choose([1, 2])
        if self.has_sidecar:
            self.start_shipper()
        flags = ["--run-id", "it", "--agents", str(count), "--spool", "spool", "--flush-timeout", "3s"]
        flags += ["--sidecar"] if self.has_sidecar else self.to
        size = [str(self.slowness), str(300 * self.is_large)]
        self.agents = [
            self.start(
                AGENT,
                "run",
                *flags,
                "--rank",
                str(rank),
                "--",
                *JOB,
                f"ledger-{rank}",
                *size,
                stdout=subprocess.DEVNULL,
            )
            for rank in range(count)
        ]

        def begun():
            return {os.path.dirname(path) for path in self.segments() if os.path.getsize(path) > 500}

        wait_for(lambda: len(begun()) == count, "the first records")

    def segments(self):
        return glob.glob(f"{self.folder}/spool/*/*.spool-v1")

    def fill(self, name, seconds):
        with contextlib.suppress(OSError), (self.folder / name / "ballast").open("ab", buffering=0) as ballast:
            while ballast.write(bytes(1 << 16)):
                pass
        time.sleep(seconds)
        (self.folder / name / "ballast").unlink(missing_ok=True)

    def spoil_checkpoint(self, how, seconds):
        # The other faults may keep a checkpoint from being made at all.
        deadline = time.monotonic() + 5
        while CHECKPOINT not in self.paths() and time.monotonic() < deadline:
            time.sleep(0.1)
        with contextlib.suppress(OSError):
            saved = self.stored(CHECKPOINT)
            self.done.append("checkpoints found and spoilt")
            time.sleep(2 * seconds * (how == "stale"))
            if how == "deleted":
                self.remove(CHECKPOINT)
            else:
                self.put(CHECKPOINT, saved if how == "stale" else saved[: len(saved) // 2])

    def strike(self, fault, pick, seconds):
        agent, index = self.agents[pick % len(self.agents)], pick % len(self.ways)
        if fault == "kill collector while finalising":
            wait_for(lambda: not any(children(agent.pid, JOB[2]) for agent in self.agents), "the jobs to end")
            time.sleep(seconds / 5)
        if fault.startswith("kill collector"):
            self.collectors[index].kill()
            time.sleep(seconds / 2)
            self.start_collector(index)
        elif fault == "kill shipper":
            self.shipper.kill()
            time.sleep(seconds / 2)
            self.start_shipper()
        elif fault in ("kill recorder", "kill agent"):
            recorders = children(agent.pid, "record") if agent.poll() is None else []
            if fault == "kill agent":
                agent.kill()
            for recorder in recorders:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(recorder, signal.SIGKILL)
        elif fault == "cut connections":
            self.ways[index].cut()
        elif fault.startswith("checkpoint"):
            self.spoil_checkpoint(fault.partition(": ")[2], seconds)
        elif fault.startswith("fill"):
            self.fill("spool" if "spool" in fault else "trainmeter-runs", seconds)
        else:
            place, _, kind = fault.partition(": ")
            way = self.store_way if place == "store" else self.ways[index]
            way.set_fault(kind)
            time.sleep(seconds)
            way.set_fault(None)

    def suffer(self):
        faults = ["kill collector", "kill collector while finalising", "cut connections", "network: lose answers"]
        faults += ["network: refuse", *sorted(LOSSY), *self.STORE_FAULTS, *["kill shipper"] * 2 * self.has_sidecar]
        # One thread for each process that is replaced, so that none is replaced twice at once.
        plans, errors = {}, []
        faults = self.random.sample(faults, self.random.randint(2, 4))
        if self.is_large:
            # Only a collector that starts anew reads the checkpoint.
            how = self.random.choice(["torn", "stale", "deleted", None])
            plans["kill collector"] = [(1.8, f"checkpoint: {how}", 0, 1)] * bool(how)
            plans["kill collector"] += [(1.9, "kill collector", pick, 0) for pick in range(len(self.ways))]
            self.done += [fault for _, fault, *_ in plans["kill collector"]]
        for fault in faults:
            at_s = self.random.uniform(0, 2.4 * self.slowness)
            pick, seconds = self.random.randrange(2), self.random.uniform(0, 1.2)
            plans.setdefault(" ".join(fault.split()[:2]), []).append((at_s, fault, pick, seconds))
            self.done.append(fault)
        began = time.monotonic()

        def follow(plan):
            try:
                for at_s, *strike in sorted(plan):
                    time.sleep(max(0, began + at_s - time.monotonic()))
                    self.strike(*strike)
            except Exception as error:
                errors.append(error)

        threads = [threading.Thread(target=follow, args=[plan]) for plan in plans.values()]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        self.assertEqual(errors, [])

    def mend(self):
        for agent in self.agents:
            agent.communicate(timeout=60)
            self.assertIn(agent.returncode, [0, -9] if "kill agent" in self.done else [0], "the job was harmed")
        if not self.has_sidecar:
            self.call(AGENT, "ship", "--spool", "spool", *self.to)
        wait_for(lambda: not self.segments(), "the spool to drain")

        def is_closed():
            paths = self.paths()
            return "it/manifest.json" in paths and ".trainmeter/open/it" not in paths

        # Only the collectors may finish the run, and a stale one may take a moment to be put right.
        wait_for(lambda: is_closed() and not time.sleep(0.6) and is_closed(), "the run to be closed")
        self.trainmeter("verify")

    def stored_records(self):
        records = set()
        for path in [path for path in self.paths() if path.endswith(".pb.zst")]:
            segment = pyarrow.input_stream(pyarrow.py_buffer(self.stored(path)), compression="zstd").read()
            for number, stored in fields(segment):
                if number == 2:
                    records.update(packed_records(stored))
                    continue
                own = (record for number, record in fields(dict(fields(stored))[1]) if number == 2)
                records.update((instance_of(stored), dict(fields(record))[1]) for record in own)
        return records

    def judge(self):
        result, records = self.result(), self.stored_records()
        completeness, is_lossy = result["completeness"], bool(LOSSY & set(self.done))
        self.assertEqual(completeness["records"], len(records))
        self.assertIn(
            f"\nit,job,{result['status']},".encode(), self.stored("report.csv").replace(result["name"].encode(), b"job")
        )
        if not is_lossy:
            self.assertEqual((result["status"], completeness["complete"]), ("succeeded", True), completeness)
        rows = Counter()
        for path in [path for path in self.paths() if path.startswith("it/metrics/steps/") and "#" not in path]:
            table = pyarrow.parquet.read_table(io.BytesIO(self.stored(path)), use_threads=False)
            rows.update(zip(table["member"].to_pylist(), table["step"].to_pylist(), strict=True))
        self.assertLessEqual(set(rows.values()), {1}, "a step is there twice")
        tally = Counter(records=len(records), steps_stored=len(rows))
        for rank in range(len(self.agents)):
            member = f"worker-{rank}"
            spans = [
                (unix_s(gap["from"]), unix_s(gap["to"]) + 1) for gap in completeness["gaps"] if gap["member"] == member
            ]
            (attempt,) = [attempt for attempt in result["attempts"] if attempt["member"] == member]
            if attempt["exit_code"] is None:
                # Nobody knows how long it went on, and the gap at its end stands for all of that.
                spans.append((max(spans)[0], float("inf")))
            output, ledger = self.stored(f"it/output/{member}.log"), self.folder / f"ledger-{rank}"
            for step, at_s in map(str.split, ledger.read_text().splitlines() if ledger.exists() else []):
                lines = output.count(f"line {step} ".encode())
                self.assertLessEqual(lines, 1)
                if (member, int(step)) not in rows or not lines:
                    is_named = any(start - 0.1 <= float(at_s) <= end + 0.1 for start, end in spans)
                    what = "line" if (member, int(step)) in rows else "step"
                    self.assertTrue(is_named, f"{what} {step} of {member} at {at_s} is in none of {completeness}")
                    tally["steps_in_gaps"] += (member, int(step)) not in rows
        return tally + Counter(self.done) + Counter(rounds_complete=completeness["complete"])

    def play(self):
        self.setUp()
        try:
            self.prepare_store()
            self.begin()
            self.suffer()
            self.mend()
            return self.judge()
        finally:
            self.doCleanups()


class DirectoryRound(Round, InDirectory, Case):
    STORE_FAULTS = ("fill store disk",) * 2

    def prepare_store(self):
        self.disk("trainmeter-runs", "48m" if self.is_large else "8m")
        self.store_env = {}


class BucketRound(Round, InBucket, Case):
    STORE_FAULTS = ("store: refuse", "store: 503", "store: stall", "store: lose answers")

    def prepare_store(self):
        self.store_way = self.proxy(self.service.endpoint())
        self.store_env = self.variables(self.store_way.url)

    def start_collector(self, index):
        # A collector does not start while its store is away, and is started again as a service manager would.
        def starts():
            with contextlib.suppress(AssertionError):
                return not super(BucketRound, self).start_collector(index)

        wait_for(starts, "a collector")


class AzureRound(BucketRound, InAzure):
    pass


USUAL = (DirectoryRound, BucketRound, DirectoryRace, BucketRound, DirectoryRound, BucketRace)
ON_AZURE = (AzureRound, AzureRound, AzureRace)


def play(kinds, seed):
    round_ = kinds[seed % len(kinds)](seed)
    try:
        return round_.play() + Counter(rounds_passed=1)
    except Exception:
        print(f"seed {seed} failed after {round_.done}:\n{traceback.format_exc()}", flush=True)
        return Counter(rounds_failed=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in [("--rounds", 12), ("--first-seed", 0), ("--at-once", 4)]:
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--azure", action="store_true", help="on Azurite, in place of a directory and MinIO")
    flags = parser.parse_args()
    kinds, seeds = ON_AZURE if flags.azure else USUAL, range(flags.first_seed, flags.first_seed + flags.rounds)
    with ThreadPoolExecutor(flags.at_once) as pool:
        tally = sum(pool.map(play, itertools.repeat(kinds), seeds), Counter())
    print(json.dumps(dict(sorted(tally.items())), indent=2))
    sys.exit(tally["rounds_failed"] > 0)


if __name__ == "__main__":
    main()
