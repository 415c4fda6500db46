"""Real, unmodified frameworks and launchers on CPUs, each against a clock that the job keeps itself."""

import itertools
import json
import re
import subprocess

from harness import ROOT, TOOLS, TRAINMETER, Case, findings, free_port, rate, slow, tier, timing_slack
from standin import gpus, uuid

BIN = TOOLS / "frameworks/bin"
JOBS = ROOT / "tests/blackbox/jobs"
PYTHON = (BIN / "python", "-B")
MPIRUN = (BIN / "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3")
DDP = JOBS / "ddp.py"
# A busy machine does make a job uneven.
OF_THE_MACHINE = {"not_steady", "periodic_stalls"}


def torchrun(ranks=2):
    return (
        *PYTHON,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )


frameworks = tier(
    "frameworks", (TOOLS / "deepspeed.done").exists(), "PyTorch and Open MPI, which `tests/run --all` installs"
)


class WithFrameworks(Case):
    def setUp(self):
        super().setUp()
        self.env |= {
            "PATH": f"{BIN}:{self.env['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUTF8": "1",
        }


@frameworks
class Frameworks(WithFrameworks):
    def assert_agrees_with_its_clock(self, result, source):
        clock = json.loads((self.folder / "clock.json").read_text())
        ends, steps = clock["ends"], result["steps"]
        trained = [
            step for step in range(max(steps["warmup"], 1) + 1, len(ends) + 1) if step not in clock["after_evaluation"]
        ]
        times_s = [ends[step - 1] - ends[step - 2] for step in trained]
        own = len(times_s) / sum(times_s)
        entry = rate(result, "steps/s")
        print(f"{entry['steady'] / own - 1:+.2%}", end=" ", flush=True)
        self.assert_near(entry["steady"], own, 0.03 + timing_slack(times_s))
        self.assertEqual((entry["source"], steps["last"]), (source, len(ends)))
        self.assertEqual(set(findings(result)) - OF_THE_MACHINE, set())

    def live_and_from_the_log(self, job, source):
        self.trainmeter("run", "--quiet", "--", *job, stderr=subprocess.STDOUT)
        result = self.only_run()
        self.assertEqual(len(result["attempts"]), 1)
        self.assert_agrees_with_its_clock(result, source)
        (log,) = self.folder.glob("trainmeter-runs/*/output/*.log")
        self.assert_agrees_with_its_clock(json.loads(self.trainmeter("parse", "--json", log).stdout), source)
        return result

    def test_hugging_face_trainer(self):
        result = self.live_and_from_the_log([*PYTHON, JOBS / "hf_trainer.py"], "hf_trainer")
        samples = rate(result, "samples/s")
        self.assert_near(samples["steady"], 8 * rate(result, "steps/s")["steady"], 1e-5)
        self.assertLess(samples["reported"], 0.9 * samples["steady"], "the Trainer's own figure includes evaluation")
        self.assertGreater(result["goodput"]["evaluation_s"], 0)
        self.assertLessEqual({"loss", "eval_loss"}, set(result["metrics"]))

    @slow
    def test_a_trainer_that_is_preempted_and_resumed(self):
        times_s = []
        for how, code in ("preempt", 143), ("resume", 0):
            result = self.measure([*PYTHON, JOBS / "hf_trainer.py", how], code=code)
            clock = json.loads((self.folder / "clock.json").read_text())
            steps = enumerate(itertools.pairwise(clock["ends"]), 2)
            times_s += [end - start for step, (start, end) in steps if step not in clock["after_evaluation"]]
        self.assert_near(rate(result, "steps/s")["steady"], len(times_s) / sum(times_s), 0.05 + timing_slack(times_s))
        self.assertEqual((result["steps"]["last"], len(result["attempts"])), (200, 2))
        state = self.trainmeter("parse", "--json", "checkpoints/checkpoint-200/trainer_state.json").stdout
        self.assert_near(json.loads(state)["metrics"]["loss"], result["metrics"]["loss"], 0.001)

    @slow
    def test_stable_baselines3(self):
        result = self.measure([*PYTHON, JOBS / "ppo.py"])
        times_s = [
            end - start
            for start, end in itertools.pairwise(json.loads((self.folder / "clock.json").read_text())["ends"])
        ]
        entry = rate(result, "samples/s")
        self.assertEqual(entry["source"], "stable_baselines3")
        self.assert_near(entry["steady"], 1024 * len(times_s) / sum(times_s), 0.05 + timing_slack(times_s))

    def test_a_nan_that_the_trainer_logs_as_0_fails_the_gate(self):
        result = self.measure([*PYTHON, JOBS / "hf_trainer.py", "diverge"], "--name", "gpt")
        self.assertIn("nan_loss", findings(result))
        self.trainmeter("gate", "gpt", code=4)

    def test_a_real_job_is_gated_night_after_night(self):
        # The tolerance is wide, since a shared machine's runs differ by much.
        for commit, words, code in [("a", [], 3), ("b", [], 0), ("c", ["slow"], 4)]:
            flags = ["--name", "ddp", "--label", f"commit={commit}", "--require-stored"]
            self.trainmeter("run", *flags, "--", *torchrun(), DDP, *words)
            said = self.trainmeter("gate", "ddp", "--tolerance", "45%", code=code).stdout.decode()
        self.assertIn("label commit: b -> c", said)
        self.trainmeter("gate", "ddp", "--accept", "--reason", "four passes in a step")
        self.trainmeter("gate", "ddp")

    def test_lightning(self):
        result = self.live_and_from_the_log([*PYTHON, JOBS / "lightning_fit.py", "TQDMProgressBar", "0.5"], "lightning")
        self.assertGreater(result["goodput"]["evaluation_s"], 0)

    @slow
    def test_lightning_with_rich_on_a_terminal(self):
        terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
        job = [*PYTHON, JOBS / "lightning_fit.py", "RichProgressBar", "0.5"]
        self.call(*PYTHON, "-c", terminal, TRAINMETER, "run", "--", *job, env={"TERM": "xterm"})
        self.assert_agrees_with_its_clock(self.only_run(), "lightning")

    @slow
    def test_lightning_with_rich_in_a_pipe_shows_only_its_last_epoch(self):
        result = self.measure([*PYTHON, JOBS / "lightning_fit.py", "RichProgressBar", "1.0"])
        last_epoch = json.loads((self.folder / "clock.json").read_text())["ends"][-120:]
        self.assert_near(rate(result, "steps/s")["steady"], 119 / (last_epoch[-1] - last_epoch[0]), 0.03)
        self.assertEqual((findings(result), result["steps"]["last"], result["goodput"]), (["one_report"], 360, None))

    @slow
    def test_around_torchrun(self):
        self.live_and_from_the_log([*torchrun(), DDP], "tqdm")

    def test_around_torchrun_with_prefixes(self):
        self.live_and_from_the_log([*torchrun(), "--tee=3", DDP], "tqdm")

    def test_around_mpirun_with_tags(self):
        self.live_and_from_the_log([*MPIRUN, "--tag-output", *PYTHON, DDP], "tqdm")

    def assert_ranks_joined(self, members):
        result = self.only_run()
        self.assertEqual(sorted(attempt["member"] for attempt in result["attempts"]), members)
        self.assertEqual((result["status"], result["completeness"]["agents_expected"]), ("succeeded", len(members)))
        self.assert_agrees_with_its_clock(result, "tqdm")

    @slow
    def test_under_torchrun(self):
        self.call(*torchrun(), "--no-python", TRAINMETER, "run", "--", *PYTHON, DDP)
        self.assert_ranks_joined(["worker-0", "worker-1"])

    @slow
    def test_under_mpirun(self):
        self.call(*MPIRUN, TRAINMETER, "run", "--", *PYTHON, DDP)
        self.assert_ranks_joined(["worker-0", "worker-1", "worker-2"])

    def test_around_and_under_mpirun(self):
        self.trainmeter("run", "--", *MPIRUN, TRAINMETER, "run", "--", *PYTHON, DDP)
        self.assert_ranks_joined(["launcher-0", "worker-0", "worker-1", "worker-2"])

    def test_a_crash_hidden_by_tee(self):
        result = self.measure(["bash", "-c", '"$@" | tee log', "bash", *torchrun(), DDP, "crash"])
        (finding,) = [finding for finding in result["findings"] if finding["kind"] == "ended_early"]
        self.assertRegex(finding["message"], r"stopped at step (39|40) of 300 and crashed with .*RuntimeError")

    def test_the_real_gpu_check_tells_right_from_wrong(self):
        """On stand-ins: this nvidia-smi agrees with the stand-in NVML in all but the temperature."""
        row = f"{uuid(0)}, NVIDIA H100 80GB HBM3, 575.57.08, 300.00, 90, 30720, 80, 1755, 0"
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{row}'\n")
        (self.folder / "nvidia-smi").chmod(0o755)
        check = [*PYTHON, ROOT / "tests/real-gpu.py", "--binary", TRAINMETER, "--device", "cpu", "--seconds", "3"]
        stdout = self.call(*check, env={**gpus(), "PATH": f"{self.folder}:{self.env['PATH']}"}, code=1).stdout.decode()
        self.assertEqual(
            re.findall(r"(?m)^WRONG (?!overhead|inside: [aot])(\w+:? \w+)", stdout), ["peak temperature"], stdout
        )
        # A second of a busy CPU is too short for their bounds.
        self.assertEqual(len(re.findall(r"inside: [aot].* trainmeter \d", stdout)), 3, stdout)
        self.assertRegex(stdout, r"overhead, % +-?\d")
