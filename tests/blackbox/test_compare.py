"""`compare`, on runs whose speed is exact."""

import json
from xml.etree import ElementTree

from harness import TRAINMETER, Case, python, stepping
from standin import gpus


class Compare(Case):
    def parsed(self, run, speed, *flags, unit="samples", work=32):
        events = "".join(
            json.dumps({"step": step, unit: work, "time": 1e9 + step * work / speed}) + "\n" for step in range(1, 101)
        )
        self.trainmeter(
            "parse", "-", "--store", self.store, "--run-id", run, "--name", "n", *flags, input=events.encode()
        )

    def compare(self, line, code):
        return self.trainmeter("compare", *line.split(), code=code).stdout.decode()

    def test_two_runs_pass_or_regress_or_are_too_close_to_call(self):
        for run, speed in [("base", 1000), ("same", 990), ("edge", 950), ("slow", 900), ("fast", 1300)]:
            self.parsed(run, speed)
        self.assertRegex(self.compare("base same", 0), r"(?s)^PASS.*1,000 to 990.0 samples/s: -1.0%.*no repeats")
        for line, code in [
            ("base edge", 3),
            ("base slow", 4),
            ("base fast", 0),
            ("base slow --tolerance 15%", 0),
            ("slow --min 850", 0),
            ("slow --min 950", 4),
            ("base same --min 995", 4),
        ]:
            self.compare(line, code)
        self.compare("base", 2)
        self.compare("base nobody", 1)

    def test_repeats_give_the_spread_and_a_selection_leaves_the_candidate_out(self):
        for run, speed in enumerate([500, 1000, 1100, 900, 930]):
            self.parsed(f"r{run}", speed, "--label", f"branch={'main' if run < 4 else 'new'}")
        said = json.loads(self.compare("name=n,last=3 name=n,last=1 --json", 3))
        self.assertEqual((said["baseline"], said["candidate"]), (["r1", "r2", "r3"], ["r4"]))
        self.assert_near(said["checks"][0]["spread"], 0.1004, 0.01)
        self.assertEqual(len(json.loads(self.compare("branch=main branch=new --json", 3))["baseline"]), 4)
        self.assertIn("no other good run", self.compare("branch=none branch=new", 3))

    def test_the_last_of_saved_logs_is_the_one_stored_last(self):
        for run, speed in [("b", 1000), ("c", 1000), ("a", 500)]:
            self.parsed(run, speed)
        self.assertEqual(json.loads(self.compare("name=n name=n,last=1 --json", 4))["candidate"], ["a"])

    def test_a_baseline_is_from_before_its_candidate(self):
        for run, speed in [("a", 1000), ("b", 500), ("c", 500)]:
            self.parsed(run, speed)
        self.assertEqual(json.loads(self.compare("name=n,last=1 b --json", 4))["baseline"], ["a"])

    def test_an_unreadable_run_is_not_passed_over_for_an_older_one(self):
        for run in "abc":
            self.parsed(run, 1000)
        (self.store / "c/result/result.json").write_text('{"schema_version": 2}')
        server = self.http_url(self.collector("--http", "127.0.0.1:0")[0])
        for flags in ("", f"--server {server}"):
            self.assertIn("c cannot be read", self.compare(f"name=n name=n,last=1 {flags}", 3))
        self.compare("name=n b", 0)

    def test_a_job_that_was_stopped_and_exited_with_0_is_no_baseline(self):
        self.parsed("base", 800)
        job = ["sh", "-c", 'trap "exit 0" TERM; "$@"; echo ready; while :; do sleep 0.05; done', "sh"]
        process = self.start(TRAINMETER, "run", "--run-id", "it", "--name", "n", "--", *job, *stepping(50, samples=32))
        process.stdout.readline()
        process.terminate()
        self.finish(process)
        self.assertIn("was told to stop", self.compare("base it", 3))
        self.assertIn("no other good run", self.compare("name=n base", 3))

    def test_a_loss_that_is_no_number_is_a_regression_and_no_baseline(self):
        for run, loss in [("sound", "7.0"), ("nan", "nan")]:
            log = "".join(f"{step}0\timages/sec: 90.0 +/- 0.0 (jitter = 0.0)\t{loss}\n" for step in range(1, 30))
            self.trainmeter("parse", "-", "--store", self.store, "--run-id", run, "--name", "n", input=log.encode())
        self.assertIn("not been a finite number", self.compare("sound nan", 4))
        self.compare("nan --min 5", 4)
        self.assertIn("no other good run", self.compare("name=n sound", 3))

    def test_a_failure_is_a_regression_and_what_is_unknown_is_not(self):
        self.parsed("base", 1000)
        self.parsed("larger", 1000, work=64)
        self.parsed("tokens", 1000, unit="tokens")
        self.trainmeter("run", "--run-id", "silent", "--", "true")
        self.trainmeter("run", "--run-id", "early", "--", "sh", "-c", "python3 -c '1/0' | cat")
        self.trainmeter("run", "--run-id", "failed", "--name", "n", "--", "false", code=1)
        self.assertIn("failed (exit code 1)", self.compare("base name=n,last=1", 4))
        self.assertIn("ended early", self.compare("base early", 4))
        self.assertIn("32.00 samples in a step", self.compare("base larger", 3))
        self.assertIn("has no throughput", self.compare("base silent", 3))
        self.compare("failed base", 3)
        self.assertIn(b"unlike units", self.trainmeter("compare", "base", "tokens", code=1).stderr)
        self.compare("base tokens --unit steps/s", 0)

    def test_evaluations_are_judged_by_their_metrics_and_what_differed_is_shown(self):
        for run, accuracy, loss, driver, protocol in [
            ("old", 0.9, 1.0, "550.1", "LL"),
            ("new", 0.7, 0.5, "570.2", "<b>|Simple"),
        ]:
            job = python(
                f"open('m.json', 'w').write('{json.dumps({'accuracy': accuracy, 'eval_loss': loss, 'size': 3})}')"
            )
            self.trainmeter(
                "run",
                "--run-id",
                run,
                "--result-file",
                "m.json",
                "--",
                *job,
                env={**gpus(f"driver={driver}"), "NCCL_PROTO": protocol},
            )
        said = json.loads(self.compare("old new --json", 4))
        self.assertEqual(
            {check["name"]: check["verdict"] for check in said["checks"]},
            {"accuracy": "regression", "eval_loss": "pass", "size": None},
        )
        self.assertEqual(
            [difference["what"] for difference in said["differences"]], ["NCCL_PROTO", "command", "driver"]
        )
        self.compare("old new --metric eval_loss", 0)
        self.compare("old new --metric absent:higher", 3)
        self.assertIn(r"| NCCL\_PROTO | LL | \<b\>\|Simple |", self.compare("old new --format markdown", 4))
        suite = ElementTree.fromstring(self.compare("old new --format junit", 4))[0]
        self.assertEqual(
            (suite.get("tests"), suite.get("failures"), suite.find("testcase[failure]").get("name")),
            ("2", "1", "accuracy"),
        )
