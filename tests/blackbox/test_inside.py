"""Real PyTorch jobs that print nothing: their rates from inside, and the rank that is slow, crashes or hangs."""

import itertools
import json
import os
import random
import re

import test_frameworks
from harness import ROOT, TOOLS, TRAINMETER, findings, rate, slow
from standin import gpus, uuid
from test_frameworks import JOBS, MPIRUN, OF_THE_MACHINE, PYTHON, frameworks, torchrun

SILENT = JOBS / "silent.py"
OF_RANKS = {"slow_rank", "input_bound", "uneven_stages", "uneven_work", "unsynced_gc", "hang", "crash"}


class Inside(test_frameworks.WithFrameworks):
    def own(self, rank=0):
        return json.loads((self.folder / f"own-{rank}.json").read_text())

    def launch(self, launcher, *words, flags=("--inside",), **options):
        """Runs three ranks as a new run, with one agent around torchrun or one in each of mpirun's ranks."""
        self.runs = getattr(self, "runs", 0) + 1
        (self.folder / "rendezvous").unlink(missing_ok=True)
        run = [TRAINMETER, "run", "--run-id", f"run-{self.runs}", *flags, "--"]
        command = {
            "alone": [*run, *PYTHON],
            "torchrun": [*run, *torchrun(3)],
            "around mpirun": [*run, *MPIRUN, *PYTHON],
            "under mpirun": [*MPIRUN, *run, *PYTHON],
        }[launcher]
        self.last = self.call(*command, SILENT, *map(str, words), **options)
        return json.loads(self.trainmeter("show", f"run-{self.runs}", "--json").stdout)

    def assert_tokens_agree(self, result, ranks, left_out=()):
        ends, tokens = (
            self.own()["ends"],
            [sum(step) for step in zip(*(self.own(rank)["tokens"] for rank in range(ranks)), strict=True)],
        )
        steps = [step for step in range(max(result["steps"]["warmup"], 1), len(ends)) if step not in left_out]
        own = sum(tokens[step] for step in steps) / sum(ends[step] - ends[step - 1] for step in steps)
        entry = rate(result, "tokens/s")
        print(f"{entry['steady'] / own - 1:+.2%}", end=" ", flush=True)
        self.assert_near(entry["steady"], own, 0.02)
        self.assertEqual((entry["source"], result["steps"]["last"]), ("inside", len(ends)))

    def only(self, result, kind):
        self.assertEqual([found for found in findings(result) if found in OF_RANKS], [kind], result["findings"])
        return next(finding for finding in result["findings"] if finding["kind"] == kind)


@frameworks
class Meter(Inside):
    def test_it_changes_no_loss_no_graph_no_module_and_no_output(self):
        words = ["--steps", 20, "compile", "accumulate"]
        bare = self.call(*PYTHON, SILENT, *map(str, words))
        before = self.own()
        result = self.launch("alone", *words, flags=["--inside", "--quiet"])
        for key in ("losses", "graphs", "modules"):
            self.assertEqual(self.own()[key], before[key], key)
        self.assertEqual((self.last.stdout, self.last.stderr.count(b"\n")), (bare.stdout, bare.stderr.count(b"\n")))
        self.assert_tokens_agree(result, 1)

    def test_two_optimizers_overflows_evaluation_and_saving(self):
        result = self.launch("alone", "optimizers", "scaler", "evaluate", "save", "workers")
        self.assert_tokens_agree(result, 1, left_out={10, 20, 30, 40, 50})
        self.assertTrue(any(after < before for before, after in itertools.pairwise(self.own()["scales"])))
        self.assertGreater(result["goodput"]["evaluation_s"], 0.9)
        self.assertGreater(result["breakdown"]["checkpoint_s"], 0)
        self.assert_near(rate(result, "tokens/s")["steady"], 16 * rate(result, "samples/s")["steady"], 1e-4)

    def test_ddp_with_accumulation_is_tied_to_gpus(self):
        result = self.launch("torchrun", "accumulate", "unsharded", env=gpus("healthy=1 gpus=3"))
        self.assert_tokens_agree(result, 3)
        self.assertEqual([(rank["rank"], rank["gpu"]) for rank in result["ranks"]], [(n, uuid(n)) for n in range(3)])
        self.assert_near(sum(result["breakdown"].values()), 1 / rate(result, "steps/s")["steady"], 0.1)
        self.assertEqual(OF_RANKS & set(findings(result)), set())

    def test_fsdp2(self):
        self.assert_tokens_agree(self.launch("under mpirun", "fsdp", "unsharded"), 3)

    @slow
    def test_deepspeed_with_two_groups_of_parameters(self):
        env = {"PYTHONPATH": str(TOOLS / "deepspeed"), "DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}
        self.assert_tokens_agree(self.launch("torchrun", "--steps", 40, "deepspeed", "unsharded", env=env), 3)

    def test_ranks_that_may_share_a_batch_give_no_count(self):
        result = self.launch("torchrun", "--steps", 20, "unwrapped", "unsharded")
        self.assertEqual([entry["unit"] for entry in result["throughput"]], ["steps/s"])
        self.assertIn("ranks may share a batch", result["missing"]["inside"])

    def assert_agrees_with_the_trainer(self, job, unit, each):
        result = self.measure([*PYTHON, *job], "--inside")
        clock = json.loads((self.folder / "clock.json").read_text())
        ends, first = clock["ends"], max(result["steps"]["warmup"], 1) + 1
        trained = [step for step in range(first, len(ends) + 1) if step not in clock["after_evaluation"]]
        own = each * len(trained) / sum(ends[step - 1] - ends[step - 2] for step in trained)
        print(f"{rate(result, unit)['steady'] / own - 1:+.2%}", end=" ", flush=True)
        self.assert_near(rate(result, unit)["steady"], own, 0.02)
        self.assertEqual((result["throughput"][0]["source"], result["steps"]["last"]), ("inside", len(ends)))
        self.assertEqual(set(findings(result)) - OF_THE_MACHINE, set())
        return result

    @slow
    def test_hugging_face_trainer(self):
        result = self.assert_agrees_with_the_trainer([JOBS / "hf_trainer.py"], "tokens/s", 8 * 64)
        self.assertEqual((result["steps"]["total"], "loss" in result["metrics"]), (200, True))

    @slow
    def test_lightning(self):
        job = [JOBS / "lightning_fit.py", "TQDMProgressBar", "0.5"]
        parts = self.assert_agrees_with_the_trainer(job, "samples/s", 128)["breakdown"]
        self.assertGreater(min(parts["compute_s"], parts["optimizer_s"]), parts["data_s"])

    def loop(self, name):
        self.trainmeter("run", "--inside", "--run-id", name, "--", *PYTHON, JOBS / "loops.py", name)
        return self.result(name)

    def test_batches_that_are_reused_mixed_short_or_validated_are_counted_once(self):
        for name in ("reused", "mixed", "short_epochs", "validated"):
            with self.subTest(name):
                result, own = self.loop(name), json.loads((self.folder / f"{name}.json").read_text())
                first = max(result["steps"]["warmup"], 1)
                truth = sum(own["samples"][first:]) / (own["ends"][-1] - own["ends"][first - 1])
                self.assert_near(rate(result, "samples/s")["steady"], truth, 0.02)

    def test_a_batch_that_is_read_ahead_counts_in_its_own_step(self):
        result = self.loop("read_ahead")
        self.assert_near(rate(result, "samples/s")["steady"], 8 * rate(result, "steps/s")["steady"], 1e-5)

    def test_a_second_loader_that_may_not_train_leaves_the_count_absent(self):
        self.assertEqual([entry["unit"] for entry in self.loop("ambiguous")["throughput"]], ["steps/s"])

    def test_the_wait_for_a_thread_that_prefetches_is_for_data(self):
        self.only(self.loop("prefetched"), "input_bound")

    def test_it_keeps_no_dataset_alive_and_spoils_no_script_or_full_graph(self):
        self.assertEqual(self.loop("unharmed")["status"], "succeeded")

    def test_cuda_events_are_read_late_and_never_waited_for(self):
        """On a stand-in for torch.cuda, whose GPU is three steps behind and takes twice the host's time."""
        result = self.measure([*PYTHON, JOBS / "late_events.py"], "--inside")
        self.assertEqual((result["steps"]["last"], result["ranks"][0]["steps"]), (30, 27))
        self.assert_near(result["breakdown"]["compute_s"] * rate(result, "steps/s")["steady"], 2, 0.2)

    def test_a_fault_of_its_own_turns_it_off(self):
        script = """import torch
optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
torch.distributed.is_initialized = None
for _ in range(3): weight.sum().backward(); optimizer.step()
print("done")"""
        result = self.measure([*PYTHON, "-c", script], "--inside")
        self.assertEqual((self.last.stdout, result["status"]), (b"done\n", "succeeded"))
        self.assertRegex(result["missing"]["inside"], "turned itself off: TypeError")


@frameworks
class Faults(Inside):
    def setUp(self):
        super().setUp()
        self.rank = random.Random(f"{os.environ.get('SEED', 1)} {self.id()}").randrange(3)

    def named(self, launcher, kind, *words, **options):
        finding = self.only(self.launch(launcher, "--rank", self.rank, *words, **options), kind)
        self.assertEqual(finding["evidence"]["rank"], self.rank, finding)
        self.assertEqual(finding["evidence"]["node"], os.uname().nodename)
        return finding

    def test_the_readmes_slow_rank(self):
        (self.folder / "examples").symlink_to(ROOT / "examples")
        (line,) = re.findall(r"(?m)^trainmeter (run --inside .*examples/ranks.py.*)$", (ROOT / "README.md").read_text())
        said = self.trainmeter(*line.replace("--standalone", " ".join(torchrun()[-2:])).split()).stderr.decode()
        self.assertRegex(said, r"slow_rank: rank 1 \(.*\) is \d\d% slower than its peers")

    @slow
    def test_a_slow_rank_under_mpirun(self):
        finding = self.named("under mpirun", "slow_rank", "slow", env=gpus("healthy=1 gpus=3"))
        self.assertEqual(
            (finding["evidence"]["gpu"], finding["evidence"]["member"]),
            (uuid(self.own(self.rank)["local_rank"]), f"worker-{self.rank}"),
        )
        self.assertTrue(0.12 < finding["evidence"]["excess"] < 0.25 and finding["cost"]["share"] > 0, finding)

    def test_a_starved_rank(self):
        self.named("torchrun", "input_bound", "starved", "fsdp")

    @slow
    def test_collections_at_different_times(self):
        self.only(self.launch("around mpirun", "--steps", 30, "gc"), "unsynced_gc")

    def test_healthy_runs_accuse_nobody(self):
        for index in range(int(os.environ.get("RUNS", 1))):
            launcher, words = (
                ["under mpirun", "torchrun"][index % 2],
                [["workers"], ["fsdp"], ["evaluate", "save"]][index % 3],
            )
            result = self.launch(launcher, *words, flags=["--inside", "--hang-after", "20s"])
            self.assertEqual((OF_RANKS & set(findings(result)), len(result["ranks"])), (set(), 3), result["findings"])

    def test_out_of_memory_around_torchrun_leads_everything(self):
        (self.folder / "message").touch()
        crash = self.named("torchrun", "crash", "oom", flags=["--termination-log", "message"], code=1)
        self.assertRegex(
            crash["message"], r"ran out of GPU memory in misbehave \(silent.py:\d+\): .*CUDA out of memory"
        )
        said = self.last.stderr.decode().rpartition("trainmeter: ")[2]
        self.assertNotIn("--pattern", said)
        page = self.stored("run-1/result/report.html").decode().partition("<h2")[0]
        for shown in (
            said.splitlines()[1],
            (self.folder / "message").read_text(),
            self.trainmeter("list").stdout.decode(),
            page,
        ):
            self.assertIn(f"rank {self.rank} ({os.uname().nodename}) failed first", shown)
        saved = json.loads(self.trainmeter("parse", "--json", "trainmeter-runs/run-1/output/worker-0.log").stdout)
        self.assertEqual([saved["findings"][0]["evidence"][key] for key in ("rank", "cause")], [self.rank, "cuda_oom"])

    @slow
    def test_a_segfault_under_each_launcher(self):
        for launcher in ("torchrun", "around mpirun", "under mpirun"):
            with self.subTest(launcher):
                crash = self.named(launcher, "crash", "segfault", flags=[], code={1, 139})
                self.assertEqual(crash["evidence"]["cause"], "segfault")

    def test_an_error_across_agents(self):
        crash = self.named("under mpirun", "crash", "error", flags=[], code=1)
        self.assertEqual(crash["evidence"]["error"], "ValueError: a label is out of range")

    def test_a_hang_in_the_second_step_of_a_silent_job(self):
        flags = ["--hang-after", "15s", "--on-hang", "terminate"]
        hang = self.named("torchrun", "hang", "--at", 2, "hang", "spins", flags=flags, code=1)
        self.assertRegex(
            hang["message"],
            rf"2 ranks \(.*\) wait in DistributedDataParallel.*rank {self.rank} .* is in read_next_shard",
        )
        self.assertRegex(
            self.trainmeter("stacks", "run-1").stdout.decode(), rf"rank {self.rank} .*\n +read_next_shard \("
        )

    @slow
    def test_a_hang_across_agents_has_flight_recorders_counts(self):
        flags = ["--inside", "--hang-after", "12s", "--on-hang", "terminate"]
        hang = self.named("under mpirun", "hang", "hang", flags=flags, code={1, 143})
        begun = hang["evidence"]["collectives_begun"]
        self.assertEqual((min(begun, key=begun.get), len(set(begun.values()))), (str(self.rank), 2))

    def test_a_timeout_names_the_rank_that_did_not_arrive(self):
        result = self.launch(
            "torchrun", "--rank", self.rank, "--timeout-s", 15, "hang", flags=["--hang-after", "10s"], code=1
        )
        evidence = result["findings"][0]["evidence"]
        self.assertEqual((evidence["cause"], evidence["absent_rank"]), ("timeout", self.rank))


@frameworks
class Tuning(Inside):
    def test_a_sweep_over_ranks_ends_each_trial_early_and_gives_the_scaling(self):
        job = [*torchrun("{n}"), ROOT / "examples/tune.py", "--bs=16"]
        done = self.trainmeter("sweep", "--inside", "--max-steps=60", "-p", "n=1,2", "--json", "--", *job)
        one, two = json.loads(done.stdout)["rows"]
        self.assertEqual(
            [(row["ranks"], row["failures"], row["unit"]) for row in (one, two)],
            [(1, 0, "samples/s"), (2, 0, "samples/s")],
        )
        self.assert_near(two["scaling_efficiency"], two["mean"] / one["mean"] / 2, 0.001)
        torch = self.call(
            *PYTHON, "-c", "from importlib.metadata import version; print(version('torch'))"
        ).stdout.decode()
        for run in self.listed():
            self.assertEqual((run["end_reason"], run["provenance"]["versions"]["torch"]), ("stopped", torch.strip()))
            self.assertFalse({"crash", "ended_early"} & set(findings(run)))
