"""`sweep` and `table` on one machine."""

import csv
import json
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

from harness import ROOT, TRAINMETER, Case, findings, python, rate, wait_for
from standin import gpus

PACED = [sys.executable, str(ROOT / "tests/blackbox/jobs/paced.py")]


class Sweeps(Case):
    def sweep(self, flags, *command, **options):
        self.last = self.trainmeter("sweep", "--name=tune", "--json", *flags.split(), "--", *command, **options)
        return json.loads(self.last.stdout)["rows"]

    def test_every_setting_is_run_in_turns_and_the_best_is_marked(self):
        flags = "-p bs=32,64,999 -p step=0.01,0.0101 --repeats 2 --plot plot.svg"
        rows = self.sweep(flags, *PACED, "{bs}", "{step}")
        runs = self.listed()
        settings = [(bs, step) for bs in ("32", "64", "999") for step in ("0.01", "0.0101")]
        self.assertEqual([(run["labels"]["bs"], run["labels"]["step"]) for run in runs], 2 * settings)
        self.assertEqual([row["mean"] and round(row["mean"]) for row in rows], [3200, 3168, 6400, 6337, None, None])
        self.assertEqual([(len(row["runs"]), row["failures"]) for row in rows], 4 * [(2, 0)] + 2 * [(2, 2)])
        self.assertEqual([row["parameters"] for row in rows if row["is_best"]], [{"bs": "64", "step": "0.01"}])
        self.assertIn("out of GPU memory", rows[-1]["crash"])
        self.assertIn("[12/12] bs=999 step=0.0101 repeat=2: failed", self.last.stderr.decode())
        texts = "".join(ElementTree.parse(self.folder / "plot.svg").getroot().itertext())
        self.assertIn("bs=64 step=0.016,400 samples/s, best", texts)

        def table(*flags):
            return self.trainmeter("table", *flags).stdout.decode()

        self.assertEqual(json.loads(table("name=tune", "--by", "bs,step", "--json"))["rows"], rows)
        self.assertEqual(table("tune"), table("--name", "tune", "--by", "bs,step"))
        self.assertIn("differ in `step`", table("tune", "--by", "bs"))
        best = list(csv.DictReader(table("tune", "--csv").splitlines()))[2]
        self.assertEqual(
            (best["bs"], best["runs"], round(float(best["mean"])), best["is_best"]), ("64", "2", 6400, "true")
        )
        self.assertRegex(table("tune", "--format", "markdown"), r"^\| bs \| step \|.*\n\| --- .*\n\| 32 \| 0.01 \|")
        self.assertIn(b"the nearest is `bs`", self.trainmeter("table", "tune", "--by", "bz", code=1).stderr)

        sides = [next(run["id"] for run in runs if run["labels"]["bs"] == bs) for bs in ("32", "64")]
        self.assertIn(b"--unit samples/s", self.trainmeter("compare", *sides, code=3).stdout)
        self.assertIn(b"label bs: 32 -> 64", self.trainmeter("compare", *sides, "--unit", "samples/s").stdout)
        self.trainmeter("compare", "bs=64", "bs=32", code=4)

    def test_a_table_has_memory_mfu_energy_and_scaling(self):
        for devices, batch in (("0", "100"), ("0,1", "150")):
            flags = f"--label size={len(devices)} --interval 100ms --tokens-per-step {batch} --parameters 1e9"
            self.sweep(flags, *PACED, batch, "0.02", "150", env=gpus("healthy=1", devices))
        one, two = json.loads(self.trainmeter("table", "--json").stdout)["rows"]
        self.assertEqual((one["gpus"], two["gpus"], two["gpu_memory_peak_bytes"] > 0), (1, 2, True))
        figures = [two["speedup"], two["scaling_efficiency"], one["mfu"], one["joules_per_token"]]
        for found, expected in zip(figures, [1.5, 0.75, 5000 * 6e9 / 989e12, 620 / 5000], strict=True):
            self.assert_near(found, expected, 0.05)

    def test_nothing_of_a_trial_is_left_to_slow_the_next(self):
        job = "setsid sleep 600 >/dev/null 2>&1 & echo $! > pid; sleep {s}"
        rows = self.sweep("-p s=0,600 --timeout 2s", "sh", "-c", job, code=1)
        self.assertEqual([(row["failures"], "timed" in str(row["crash"])) for row in rows], [(0, False), (1, True)])
        status = Path(f"/proc/{(self.folder / 'pid').read_text().strip()}/status")
        wait_for(lambda: not status.exists() or "zombie" in status.read_text(), "the end of the process")

    def test_a_short_bar_before_training_does_not_end_a_trial(self):
        job = r"""
            import sys, time
            for done in range(101):
                time.sleep(0.02)
                print(f"\r{done}%|###| {done}/100 [00:01<00:01, 50.00it/s]", end="", file=sys.stderr, flush=True)
            print(file=sys.stderr)
            for step in range(1, 100_000):
                time.sleep(0.01)
                print(f"step {step} | loss 1.0")
        """
        self.sweep("--max-steps 20", *python(job))
        self.assertEqual(self.only_run()["metrics"]["loss"], 1)

    def test_a_trial_that_is_ended_early_has_succeeded_and_leaves_no_process(self):
        # The shell passes on no signal, and the total would make a shorter run look cut off.
        bar = """
            import os, time
            open("pid", "w").write(str(os.getpid()))
            for step in range(1, 100_000):
                time.sleep(0.01)
                print(f"step {step}/100000 | loss 1.0")
        """
        self.sweep("--max-steps 50", "sh", "-c", '"$@"; true', "sh", *python(bar))
        status = Path(f"/proc/{(self.folder / 'pid').read_text()}/status")
        self.assertTrue(not status.exists() or "zombie" in status.read_text())
        (row,) = self.sweep("--until 2%", *PACED, "10", "0.01", "100000")
        self.assert_near(row["mean"], 1000, 0.001)
        for run in self.listed():
            self.assertEqual(
                (run["status"], run["end_reason"], run["completeness"]["complete"]), ("succeeded", "stopped", True)
            )
            self.assertTrue(50 <= run["steps"]["last"] < 5000 and "ended_early" not in findings(run), run)

    def test_a_rate_that_is_not_known_closely_is_measured_on(self):
        erratic = """
            import json, os, random, time
            at, rng = time.time(), random.Random(1)
            for step in range(1, 401):
                time.sleep(0.01)
                at += rng.uniform(0.001, 0.019)
                print(json.dumps({"step": step, "time": at}), file=open(os.environ["TRAINMETER_EVENTS"], "a"))
        """
        self.assertEqual(self.measure(python(erratic), "--until", "0.5%")["end_reason"], "exited")

    def test_ranks_that_lose_a_stopped_peer_have_not_failed(self):
        inner = f"{TRAINMETER} run --rank"
        script = f'{inner} 1 -- sh -c "until [ -e gone ]; do sleep 0.05; done; exit 1" & '
        script += f'{inner} 0 -- "$@"; touch gone; wait $!'
        (row,) = self.sweep("--max-steps 20", "sh", "-c", script, "sh", *PACED, "10", "0.01", "100000")
        self.assertEqual((row["failures"], self.only_run()["end_reason"]), (0, "stopped"))

    def test_it_is_resumed_after_an_interruption(self):
        script = 'echo {n} >> started; [ {n} != 2 ] || [ -e go ] || exec sleep 1000; exec "$@"'
        command = ["sh", "-c", script, "sh", *PACED, "{n}", "0.01"]
        sweep = self.start(TRAINMETER, "sweep", "--name=tune", "-p", "n=1,2,3", "--", *command)
        started = self.folder / "started"
        wait_for(lambda: started.exists() and "2" in started.read_text(), "the second trial")
        sweep.send_signal(signal.SIGINT)
        self.assertIn(b"add --resume tune-", self.finish(sweep, 130).stderr)
        (self.folder / "go").touch()
        rows = self.sweep("-p n=1,2,3 --resume", *command)
        self.assertEqual((started.read_text().split(), [row["failures"] for row in rows]), (list("1223"), [0, 0, 0]))
        self.assertEqual(json.loads(self.trainmeter("table", "--json").stdout)["rows"], rows)

    def test_a_file_of_submits_kind_and_values_in_flags(self):
        text = "kind: Benchmark\nname: filed\nlabels: {team: a}\nmatrix: {bs: [8, 16]}\nrepeats: 3\ncommand:\n"
        text += "".join(f"- {word}\n" for word in [*PACED, "${{ bs }}", "0.010"])
        (self.folder / "tune.yaml").write_text(text, "utf-16")
        self.trainmeter("sweep", "-f", "tune.yaml", "--repeats", "1", "--tokens-per-step", "{bs}00")
        runs = self.listed("--name", "filed", "--label", "team=a")
        self.assertEqual([round(rate(run, "tokens/s")["steady"], -1) for run in runs], [80_000, 160_000])
        self.assertEqual(runs[0]["command"][-1], "0.010")

    def test_other_failures_and_time_limits_are_errors(self):
        rows = self.sweep("-p s=0,x,1000 --timeout 2s", "sleep", "{s}", code=1)
        self.assertEqual([row["failures"] for row in rows], [0, 1, 1])
        self.assertIn(b"took longer than 2.0 s", self.last.stderr)

    def test_through_a_collector(self):
        collector, url = self.collector("--http", "127.0.0.1:0")
        self.trainmeter("sweep", "--collector", url, "--", "true", code=2)
        (row,) = self.sweep(f"--collector {url} --server {self.http_url(collector)}", *PACED, "10", "0.01")
        self.assert_near(row["mean"], 1000, 0.001)

    def test_a_mistake_is_told_before_any_trial(self):
        for flags, words in [
            ("-p bz=1,2", "does not use {bz}"),
            ("-p bs=1,1", "a value twice"),
            ("-p bs=1,x --tokens-per-step {bs}", "invalid value 'x'"),
            ("-p bs=1 --until 2", "with its sign"),
            ("-p bs=1 --plot absent/a.svg", "a folder that exists"),
            ("-p bs=1 --each node", "needs a Slurm allocation"),
        ]:
            refused = self.trainmeter("sweep", *flags.split(), "--", "touch", "{bs}", code=2)
            self.assertIn(words, refused.stderr.decode())
        self.assertEqual([path.name for path in self.folder.iterdir()], ["tmp"])
