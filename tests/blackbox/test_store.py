"""One suite over both back ends, and what is particular to each."""

import csv
import hashlib
import io
import json
import re
import sys
import time

import minio
from backends import InBucket, InDirectory
from harness import AGENT, READERS, ROOT, TRAINMETER, Case, python, rate, readers, stepping, wait_for, warnings
from standin import gpus, skewed_clock


class Suite:
    def report(self):
        return list(csv.DictReader(io.StringIO(self.stored("report.csv").decode())))

    def contents(self):
        """Without the caches, which hold times."""
        caches = (".trainmeter/index", ".trainmeter/stamps")
        return {path: self.stored(path) for path in self.paths() if not path.startswith(caches)}

    def test_agents_whose_clocks_differ_give_one_run_at_its_true_time(self):
        for job, aheads_s in enumerate([(-300, 0, 600), (0, -300)]):
            step = {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(len(aheads_s))}
            began_s, agents, before = time.time(), [], self.segment_times_s()
            for rank, ahead_s in enumerate(aheads_s):
                node = step | skewed_clock(self.folder, ahead_s) | {"SLURM_PROCID": str(rank)}
                agents.append(self.start(TRAINMETER, "run", f"--name=j{job}", "--", *stepping(60, 0.05), env=node))
                wait_for(lambda before=before: self.segment_times_s() - before, "the first records")
            for agent in agents:
                self.finish(agent)
            self.assertLess(min(self.segment_times_s() - before), began_s - 200, "the clock was really off")
            (result,) = self.listed("--name", f"j{job}")
            self.assertEqual((result["status"], result["completeness"]["complete"]), ("succeeded", True))
            self.assertTrue(3 <= result["duration_s"] <= time.time() - began_s + 3, result["duration_s"])
            self.assertTrue(began_s - 3 <= result["started_unix_ms"] / 1e3 <= time.time())
            self.assertAlmostEqual(rate(result, "steps/s")["steady"], 20, delta=0.2)
        self.trainmeter("verify")

    def segment_times_s(self):
        return {int(name[1]) / 1e6 for path in self.paths() if (name := re.search(r"/records/(\d+)-", path))}

    def assert_manifest_is_true(self, run="it", name="manifest.json"):
        files = {path.removeprefix(f"{run}/"): self.stored(path) for path in self.paths() if path.startswith(f"{run}/")}
        listed = json.loads(files.pop(name))["files"]
        actual = [
            {"path": path, "size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
            for path, data in sorted(files.items())
        ]
        self.assertEqual(listed, actual)

    def test_the_example_leaves_the_whole_layout(self):
        done = self.trainmeter(
            "run", "--label", "team=nlp", "--", sys.executable, ROOT / "examples/train.py", "--seconds", "1"
        )
        result = self.only_run()
        run = result["id"]
        self.assertRegex(run, r"^train-\d{12}-[0-9a-z]{4}$")
        self.assertEqual(run[6:16], re.sub(r"\D", "", result["started_at"])[:10])
        paths = {re.sub(r"records/.*", "records", path.removeprefix(f"{run}/")) for path in self.contents()}
        expected = {"report.csv", "records", "manifest.json", "output/worker-0.log", "result/result.json"}
        expected |= {"result/report.html", "result/report.json"}
        expected |= {f"config/{name}.json" for name in ("command", "hardware", "software")}
        expected |= {f"metrics/{name}/part-00000.parquet" for name in ("gpu", "host", "steps")}
        self.assertEqual({path for path in paths if not path.startswith(".trainmeter/keys/")}, expected)
        self.assertEqual(result, self.result(run))
        self.assertEqual(self.stored(f"{run}/output/worker-0.log"), done.stdout)
        self.assertEqual(
            (result["status"], result["labels"], result["throughput"][0]["unit"]),
            ("succeeded", {"team": "nlp"}, "samples/s"),
        )
        self.assertRegex(done.stderr.decode(), rf"(?s)throughput +[\d,.]+ samples/s.*GPUs +none: .*files +\S*{run}\n$")
        self.assert_manifest_is_true(run)

    def test_through_a_separate_collector(self):
        _, url = self.collector()
        no_store = dict.fromkeys(["TRAINMETER_STORE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
        done = self.call(
            AGENT, "run", "--collector", url, "--run-id", "it", "--", *stepping(50, samples=8), env=no_store
        )
        self.assertIn(b"800.0 samples/s", done.stderr)
        self.assert_near(rate(self.result(), "samples/s")["steady"], 800, 0.001)
        self.assert_manifest_is_true()

    @readers
    def test_duckdb_and_pyarrow_read_the_tables(self):
        self.measure(stepping(50, samples=8, loss=1.5, lr=0.1), "--interval", "100ms", env=gpus())
        for table in ("gpu", "host", "steps"):
            (self.folder / f"{table}.parquet").write_bytes(self.stored(f"it/metrics/{table}/part-00000.parquet"))
        steps = "select run_id, member, count(*), count(distinct step), sum(samples), max(loss), "
        steps += "round(avg(step_time_s), 5), max(metrics_json->>'lr')"
        self.assertEqual(
            self.query(f"{steps} from 'steps.parquet' group by all"),
            [["it", "worker-0", 50, 50, 400, 1.5, 0.01, "0.1"]],
        )
        self.assertEqual(self.query("select avg(power_w), count(distinct uuid) from 'gpu.parquet'"), [[350, 2]])
        self.assertEqual(
            self.query("select max(rss_bytes) > 0, count(cpu_periods_total) in (0, count(*)) from 'host.parquet'"),
            [[True, True]],
        )
        script = "import pyarrow.parquet as pq\n"
        script += "for name in 'gpu host steps'.split(): print(pq.read_table(f'{name}.parquet')['time'].type)"
        self.assertEqual(self.call(READERS, "-c", script).stdout, b"timestamp[us, tz=UTC]\n" * 3)

    def test_the_report_has_every_runs_columns_and_no_formulas(self):
        self.trainmeter(
            "run", "--run-id", "a", "--name", "=cmd()", "--label", 'note=@x,"y"', "--", *stepping(30, samples=8)
        )
        self.trainmeter("run", "--run-id", "b", "--label", "team=-nlp", "--", *stepping(30, tokens=8, reward=-2))
        first, second = self.report()
        self.assertEqual(
            [first[name] for name in ("name", "labels.note", "labels.team", "unit")],
            ["'=cmd()", '\'@x,"y"', "", "samples/s"],
        )
        self.assertEqual(
            [second[name] for name in ("labels.note", "labels.team", "metrics.reward")], ["", "'-nlp", "-2.0"]
        )
        self.assert_near(float(second["steady.job.tokens_per_s"]), 800, 0.001)
        self.assertNotIn("report.kubebench.csv", self.paths())

    def test_runs_that_end_together_are_all_in_the_report(self):
        for process in [self.start(TRAINMETER, "run", "--flush-timeout", "60s", "--", "sleep", "1") for _ in range(6)]:
            self.finish(process)
        self.assertEqual(len({row["id"] for row in self.report()}), 6)

    def test_reusing_an_id_warns_and_adds_an_attempt(self):
        self.measure(["sh", "-c", "echo first; exit 1"], code=1)
        self.assertEqual(warnings(self.last.stderr), [])
        result = self.measure(["echo", "second"])
        self.assert_one_warning(self.last.stderr, "new attempt")
        self.assertEqual(
            [(attempt["member"], attempt["exit_code"]) for attempt in result["attempts"]],
            [("worker-0", 1), ("worker-0", 0)],
        )
        self.assertEqual([row["status"] for row in self.report()], ["succeeded"])
        self.assertEqual(self.stored("it/output/worker-0.log"), b"first\n\n[trainmeter: a new attempt]\nsecond\n")
        self.assert_manifest_is_true()

    def test_foreign_files_survive(self):
        foreign = {
            "it/result/result.json": b'{"total_images/sec": "71.54"}',
            "it/manifest.json": b"theirs",
            "it/output/worker-0.log": b"their log",
            "it/config/naïve #1.yaml": b"kind: MPIJob",
            "old-201902170707-8i0d/result/result.json": b"{}",
            "notes.txt": b"keep me",
            "report.kubebench.csv": b"an older copy",
        }
        for path, content in {**foreign, "report.csv": b"model\nresnet50\n"}.items():
            self.put(path, content)
        for _ in range(2):
            self.trainmeter("run", "--run-id", "it", "--", "echo", "ours")
        self.assertEqual({path: self.stored(path) for path in foreign}, foreign)
        self.assertEqual(self.stored("report.kubebench.2.csv"), b"model\nresnet50\n")
        self.assertEqual([row["id"] for row in self.report()], ["it"])
        self.assertEqual(len(self.only_run()["attempts"]), 2)
        self.assertIn(b"old-201902170707-8i0d", self.trainmeter("list").stderr)
        self.assert_manifest_is_true(name="manifest.trainmeter.json")

    def test_names_cannot_lead_out_of_the_run(self):
        self.trainmeter("run", "--name", "../../up", "--role", "../../../role", "--run-id", "x:/../y", "--", "true")
        run = self.only_run()["id"]
        self.assertRegex(run, r"^up-\d{12}-\w{4}$")
        self.assertIn(f"{run}/output/role-0.log", self.paths())
        self.assertEqual({path.split("/")[0] for path in self.paths()}, {run, "report.csv", ".trainmeter"})
        self.trainmeter("show", "../up", code=1)

    def test_list_and_show(self):
        self.measure(stepping(30, samples=8))
        self.assertRegex(self.trainmeter("list").stdout.decode(), r"^ID .*\nit +succeeded .* 800.0 samples/s +\S+\n$")
        shown = (b"trainmeter: " + self.trainmeter("show", "it").stdout).splitlines()
        self.assertLess(set(self.last.stderr.splitlines()), set(shown))
        self.assertEqual(self.trainmeter("show", "it", "--json").stdout, self.stored("it/result/result.json"))
        self.assertIn(b"i is taken for it", self.trainmeter("show", "i").stderr)

    def test_every_file_comes_back_the_same_from_the_records(self):
        self.measure(stepping(50, samples=8), "--interval", "100ms", env=gpus())
        before = self.contents()
        for path in self.paths():
            if "/records/" not in path:
                self.remove(path)
        self.trainmeter("show", "it")
        self.assertEqual(self.contents(), before)

    def test_a_damaged_or_newer_run_hides_no_other(self):
        self.measure(stepping(30))
        self.put("it/records/0-damaged.v1.pb.zst", b"\x28\xb5\x2f\xfd not zstd")
        self.put("it/result/result.json", self.stored("it/result/result.json")[:200])
        self.put("later/result/result.json", b'{"schema_version": 99}')
        result = self.only_run()
        self.assertEqual((result["steps"]["observed"], result["completeness"]["complete"]), (30, False))
        self.assertIn(b"upgrade trainmeter", self.trainmeter("show", "later", code=1).stderr)


class Directory(Suite, InDirectory, Case):
    def test_a_collector_names_why_it_cannot_write(self):
        (self.folder / "file").touch()
        for store, cause in [
            ("file", "not a directory"),
            ("file/below", "Not a directory"),
            ("/sys", "cannot write to the store /sys"),
        ]:
            self.assertIn(
                cause, self.trainmeter("collector", "--store", store, "--listen", "127.0.0.1:0", code=1).stderr.decode()
            )

    def test_reading_creates_nothing(self):
        self.assertIn(
            b"No such file", self.trainmeter("list", "--store", f"file://{self.folder}/absent", code=1).stderr
        )
        self.assertFalse((self.folder / "absent").exists())

    def test_a_result_that_the_job_writes_is_not_overwritten(self):
        job = "sleep 0.5; mkdir -p trainmeter-runs/it/result; printf 'theirs' > trainmeter-runs/it/result/result.json"
        self.trainmeter("run", "--run-id", "it", "--", "sh", "-c", job)
        self.assertEqual(self.stored("it/result/result.json"), b"theirs")
        self.assertEqual(self.only_run()["status"], "succeeded")

    def test_files_that_come_in_mid_run_survive_too(self):
        paths = ["manifest.json", "output/worker-0.log", "config/hardware.json"]
        job = "sleep 0.5; cd trainmeter-runs/it; mkdir output config; for path; do printf theirs > $path; done"
        self.measure(["sh", "-c", job, "sh", *paths])
        self.measure(["echo", "ours"])
        self.assertEqual([self.stored(f"it/{path}") for path in paths], [b"theirs"] * 3)
        self.assertTrue(self.stored("it/output/worker-0.trainmeter.log").endswith(b"ours\n"))
        self.assert_manifest_is_true(name="manifest.trainmeter.json")

    def test_a_checkpoint_or_a_looping_link_in_the_folder_holds_nothing_up(self):
        self.measure(["sh", "-c", "mkdir -p trainmeter-runs/it; truncate -s 50G trainmeter-runs/it/model.pt"])
        self.assertIn(
            {"path": "model.pt", "size_bytes": 50 << 30, "sha256": None},
            json.loads(self.stored("it/manifest.json"))["files"],
        )
        (self.folder / "trainmeter-runs/it/self").symlink_to(".")
        self.assertEqual(len(self.measure(["true"])["attempts"]), 2)
        self.assertFalse(
            [entry for entry in json.loads(self.stored("it/manifest.json"))["files"] if "self" in entry["path"]]
        )

    def test_output_is_capped_to_its_head_and_each_attempts_tail(self):
        for last in (100_000, 200_000):
            result = self.measure(["seq", str(last)], "--max-output", "2KiB")
        first, second = self.stored("it/output/worker-0.log").split(b"\n[trainmeter: a new attempt]\n")
        whole = self.last.stdout
        self.assertEqual(
            second, whole[:1024] + b"\n[trainmeter: %d bytes left out]\n" % (len(whole) - 2048) + whole[-1024:]
        )
        self.assertTrue(first.startswith(b"1\n2\n") and first.endswith(b"\n100000\n"))
        self.assertEqual(
            (result["attempts"][1]["output_bytes"], result["attempts"][1]["output_bytes_kept"]), (len(whole), 2048)
        )

    def test_no_output_keeps_none_and_still_measures(self):
        job = python("""
            for step in range(1, 4):
                print(f"iter {step}: loss 4.2, time 500.00ms")
            raise ValueError(open("private").read())
        """)
        (self.folder / "private").write_text("a patient's name")
        result = self.measure(["sh", "-c", '"$@" || true', "sh", *job], "--no-output")
        self.assertEqual(rate(result, "steps/s")["steady"], 2)
        self.assertFalse([path for path in self.paths() if "output" in path])
        self.assertNotIn("patient", json.dumps(result))

    def test_secrets_are_in_no_file_not_even_the_spool(self):
        env = {"HF_TOKEN": "s3cret-one", "DATABASE": "postgres://me:s3cret-two@db/x", "NCCL_DEBUG": "INFO"}
        job = ["true", "--api-key", "s3cret-three", "--password=s3cret-four", "--max-tokens", "7"]
        self.trainmeter("run", "--run-id", "it", "--store", "/proc/nowhere", "--", *job, env=env)
        spooled = b"".join(path.read_bytes() for path in (self.folder / "tmp").glob("*/*"))
        self.assertTrue(b"NCCL_DEBUG" in spooled and b"s3cret" not in spooled)
        self.trainmeter("ship", "--spool", "tmp")
        (command,) = json.loads(self.stored("it/config/command.json"))
        self.assertEqual(
            command["command"], ["true", "--api-key", "[redacted]", "--password=[redacted]", "--max-tokens", "7"]
        )
        (software,) = json.loads(self.stored("it/config/software.json"))
        self.assertEqual([software["environment"][name] for name in env], ["[redacted]", "[redacted]", "INFO"])


@minio.s3
class S3(Suite, InBucket, Case):
    def test_a_collector_names_why_it_cannot_write(self):
        for env, cause in [
            ({"TRAINMETER_STORE": "s3://no-such-bucket"}, "NoSuchBucket"),
            ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "SignatureDoesNotMatch"),
            ({"AWS_SECRET_ACCESS_KEY": None}, "AWS_SECRET_ACCESS_KEY is not"),
            ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must be a URL"),
            ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "http://127.0.0.1:1: Connection refused"),
        ]:
            stderr = self.trainmeter("collector", "--listen", "127.0.0.1:0", env=env, code=1).stderr.decode()
            self.assertIn(cause, stderr)
            self.assertNotIn("wrong-secret", stderr)

    def test_a_store_at_the_top_of_a_bucket(self):
        self.trainmeter("run", "--store", f"s3://{self.bucket}", "--run-id", "it", "--", "true")
        self.assertIn("it/manifest.json", minio.keys(self.bucket))
        self.assertIn(b"succeeded", self.trainmeter("list", "--store", f"s3://{self.bucket}/").stdout)


@readers
class Queries(Case):
    def test_the_manuals_queries_over_a_whole_store(self):
        for run in "ab":
            self.trainmeter("run", "--run-id", run, "--name", "n", "--", *stepping(50, samples=8), env=gpus())
        self.trainmeter("run", "--run-id", "failed", "--", "false", code=1)
        queries = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "docs/store.md").read_text())
        hottest, steps, ((name, unit, steady, hours),) = map(self.query, queries)
        self.assertEqual([row[3:] for row in hottest], [[300, 2], [400, 2]])
        self.assertEqual([(run, round(median_s, 4)) for run, median_s, _ in steps], [("a", 0.01), ("b", 0.01)])
        self.assertEqual((name, unit, round(steady)), ("n", "samples/s", 800))
        self.assert_near(hours, sum(self.result(run)["duration_s"] for run in "ab") / 3600, 0.001)
