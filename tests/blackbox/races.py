"""A seeded round in which the commands that delete race each other, the readers and a live writer.

Two stores share three runs, and one more that failed. Whatever the order, and also if a command is killed, each
step of a run that nobody asked to delete must be in the archive at the end, and the archive must verify.
"""

import json
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from backends import InAzure, InBucket
from harness import PATIENCE_S, TRAINMETER, Case, stepping

KEPT, STEPS = ("r0", "r1", "r2"), 10


class Race:
    def __init__(self, seed):
        super().__init__()
        self.random, self.done = random.Random(seed), []

    def commands(self, here, there):
        again = ["run", "--quiet", "--store", here, "--run-id"]
        # A slow writer has a live result for a while, and a quick one has none.
        job = stepping(STEPS, self.random.choice([0.01, self.SPAN_S / 4]), first=STEPS + 1)
        return {
            "move out": ["archive", "--store", here, "--to", there, "--move"],
            "move out too": ["archive", "--store", here, "--to", there, "--move"],
            "move back": ["archive", "--store", there, "--to", here, "--move"],
            "copy": ["archive", "--store", here, "--to", there],
            "rebuild": ["rebuild", "r0", "--store", self.random.choice([here, there])],
            "show": ["show", "r1", "--store", there],
            "attach": ["attach", "r1", "score.json", "--store", here],
            "write": [*again, "r0", "--", *job],
            "write to the doomed": [*again, "doomed", "--", *job],
            "prune": ["prune", "--store", here, "--older-than", "0s", "--status", "failed", "--yes"],
            "delete": ["delete", "doomed", "--store", here],
        }

    def take_part(self, words, delay_s, lifetime_s):
        time.sleep(delay_s)
        process = self.start(TRAINMETER, *words)
        try:
            process.communicate(timeout=lifetime_s or PATIENCE_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            self.assertTrue(lifetime_s, f"{words} hangs")
        return process.returncode

    def race(self, here, there):
        """Returns each command's exit code."""
        commands, plans = self.commands(here, there), {}
        movers = ["move out", self.random.choice(["move out too", "move back", "prune", "delete"])]
        others = self.random.sample(sorted(commands.keys() - set(movers)), self.random.randint(1, 4))
        for name in movers + others:
            is_killed = name.startswith("move") and self.random.random() < 0.2
            lifetime_s = self.random.uniform(0.02, self.SPAN_S) if is_killed else None
            plans[name] = (commands[name], self.random.uniform(0, self.SPAN_S) * self.random.random(), lifetime_s)
            self.done.append(f"race: {name}{', killed' * is_killed}")
        with ThreadPoolExecutor(len(plans)) as pool:
            return dict(zip(plans, pool.map(lambda plan: self.take_part(*plan), plans.values()), strict=True))

    def judge(self, codes, here, there):
        self.trainmeter("archive", "--store", here, "--to", there, "--move")
        self.assertEqual(self.listed("--store", here), [])
        verdict = self.start(TRAINMETER, "verify", "--store", there).communicate()
        self.assertEqual(verdict[0], b"", verdict[1])
        runs = {run["id"]: run for run in self.listed("--store", there)}
        for run in KEPT:
            steps = STEPS * (2 if run == "r0" and "write" in codes else 1)
            self.assertEqual((run, runs[run]["steps"]["observed"]), (run, steps))
            self.assertEqual(runs[run]["completeness"]["gaps"], [])
        if codes.get("attach") == 0:
            self.assertEqual(runs["r1"]["metrics"].get("score"), 1)
        if "write to the doomed" in codes and ("doomed" in runs or "delete" not in codes):
            # Only `delete` may take the new attempt, and then all of it.
            newest = runs["doomed"]["attempts"][-1]
            self.assertIn(newest["exit_code"], [0, 1] if "delete" in codes else [0])
            self.assertTrue(newest["exit_code"] or runs["doomed"]["steps"]["observed"] == STEPS, runs["doomed"])

    def play(self):
        self.setUp()
        try:
            here, there = self.stores()
            (self.folder / "score.json").write_text(json.dumps({"score": 1}))
            for run in KEPT:
                self.trainmeter("run", "--store", here, "--run-id", run, "--", *stepping(STEPS, 0.001))
            self.trainmeter("run", "--store", here, "--run-id", "doomed", "--", "false", code=1)
            self.trainmeter("archive", "--store", here, "--to", there, *self.random.choice([KEPT, ["r2"]]))
            self.judge(self.race(here, there), here, there)
            return Counter(self.done) + Counter(races=1)
        finally:
            self.doCleanups()


class DirectoryRace(Race, Case):
    SPAN_S = 0.4

    def stores(self):
        return "here", "there"


class BucketRace(Race, InBucket, Case):
    SPAN_S = 1.5

    def stores(self):
        bucket = f"{self.scheme}://{self.bucket}"
        return self.random.sample([f"{bucket}/one", self.random.choice([f"{bucket}/other", "other"])], 2)


class AzureRace(BucketRace, InAzure):
    pass
