"""`import`, `attach` and `download`."""

import json
import re

import minio
from harness import Case, rate, stepping

OLD, EKS = "tf-cnn-201902170707-8i0d", "mpi-job-1904151230-zz9a"
KUBECONFIG = b"apiVersion: v1\nclusters: []\ncontexts: []\nusers:\n- user: {token: s3cret-key}\n"
OLD_RESULT = b'\xef\xbb\xbf{"model": "as it was", "own": "key", "top1": 0.7, "status": "x"}'
MANIFEST = b"kind: TFJob\nspec:\n  env:\n  - {name: AWS_SECRET_ACCESS_KEY, value: s3cret-key}\n"


def log(speed, prefix=""):
    lines = ["Model:       resnet50", "Batch size:  64 global", "Step\tImg/sec\ttotal_loss"]
    lines += [f"{step}\timages/sec: {speed}.0 +/- 0.0 (jitter = 0.0)\t7.9" for step in [1, *range(10, 101, 10)]]
    return "".join(f"{prefix}{line}\n" for line in [*lines, f"total images/sec: {speed}.00"]).encode()


TREE = {
    "run1/experiments/report.csv": b'model,total_images/sec\nresnet50,"2\n\x00,,,\n',
    f"run1/experiments/{OLD}/output/worker0.log": log(250, "INFO|2019-02-17T07:08:00|/opt/runner.py|48| "),
    f"run1/experiments/{OLD}/output/ps0.log": b"waiting\n",
    f"run1/experiments/{OLD}/config/kf-job-manifest.yaml": MANIFEST,
    f"run1/experiments/{OLD}/config/admin.conf": KUBECONFIG,
    f"run1/experiments/{OLD}/output/admin.log": b"kind: Config\r\nusers: [{user: {token: s3cret-key}}]\r\n",
    f"run1/experiments/{OLD}/result/admin.cfg": b'{"kind": "Config", "users": [{"user": {"token": "s3cret"}}]}',
    f"run1/experiments/{OLD}/result/result.json": OLD_RESULT,
    f"run2/experiments/{EKS}/output/{EKS}-launcher-x7k2p": log(900),
    f"run2/experiments/{EKS}/result/result.json": b'{"model": "resn',
    "run2/kubeconfig": KUBECONFIG,
    "run2/ks-app/vendor/output/x": b"not an experiment",
}


def files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


class Import(Case):
    def write_tree(self):
        for path, content in TREE.items():
            (self.folder / "old" / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "old" / path).write_bytes(content)

    def check_runs(self):
        old, eks = self.result(OLD), self.result(EKS)
        self.assertEqual([rate(run, "samples/s")["reported"] for run in (old, eks)], [250, 900])
        self.assertEqual(
            [old[key] for key in ("name", "status", "model", "own", "batch_size")],
            ["tf-cnn", "unknown", "as it was", "key", "64 global"],
        )
        self.assertEqual(
            (old["metrics"]["top1"], eks["model"], eks["labels"]["created"]), (0.7, "resnet50", "2019-04-15T12:30")
        )
        self.assertEqual(self.stored(f"{OLD}/output/ps-0.log"), b"waiting\n")
        self.assertEqual(len(self.stored("report.csv").splitlines()), 3)
        self.assertIn(b"TFJob", next(self.store.glob(f"{OLD}/config/*/kf-job-manifest.yaml")).read_bytes())
        self.assertEqual(
            [path for path, (content, _) in files(self.store).items() if b"s3cret" in content or "admin" in path.name],
            [],
        )
        self.trainmeter("verify")

    def test_every_file_is_kept_under_its_name_or_named_as_left_out(self):
        kept = {"config/参数.yaml": b"a: 1\n", "config/模型.yaml": b"b: 2\n", "output/table.csv": b"1,2\n" * 3_000_000}
        kept |= {"output/甲.log": b"one\n", "output/乙.log": b"two\n"}
        left_out = {"result/model.bin": bytes(33 << 20), "notes.txt": b"", "output/.hidden": b""}
        others = {
            "output/worker0.log": bytes(100) + b"starting\n",
            "result/result.json": b'{"total_images/sec": "71.5"}',
        }
        for path, content in (kept | left_out | others).items():
            (self.folder / "old/it" / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "old/it" / path).write_bytes(content)
        told = self.trainmeter("import", "old").stderr.decode()
        self.assertEqual(sorted(re.findall(r"it: (\S+) is left out", told)), sorted(left_out))
        for path, content in kept.items():
            self.assertTrue(next(self.store.glob("it/" + path.replace("/", "/*/"))).read_bytes() == content, path)
        self.assertEqual(rate(self.result(), "samples/s")["reported"], 71.5)
        self.assertEqual(len({attempt["member"] for attempt in self.result()["attempts"]}), 3)

    def test_a_tree_is_imported_once_and_left_as_it_is(self):
        self.write_tree()
        source = files(self.folder / "old")
        done = self.trainmeter("import", "old")
        self.assertEqual(done.stdout.decode(), f"{OLD}: imported\n{EKS}: imported\n")
        self.assertRegex(
            done.stderr.decode(), "(?s)admin.conf is left out: it looks like a kubeconfig.*result.json adds no keys"
        )
        self.check_runs()
        stored = files(self.store)
        self.assertEqual(self.trainmeter("import", "old/run1/experiments/").stdout.decode(), f"{OLD}: already there\n")
        self.trainmeter("import", f"old/run2/experiments/{EKS}")
        self.assertEqual((files(self.store), files(self.folder / "old")), (stored, source))

    def test_a_result_with_no_log_keeps_its_figures(self):
        for run, result in [(OLD, {"total_images/sec": "123.4", "num_batches": "100"}), (EKS, {"acc": "0.7"})]:
            (self.folder / "old" / run / "result").mkdir(parents=True)
            (self.folder / "old" / run / "result/result.json").write_text(json.dumps(result))
        self.trainmeter("import", "old")
        self.assertEqual((rate(self.result(OLD), "samples/s")["reported"], self.result(OLD)["metrics"]), (123.4, {}))
        self.assertEqual((self.result(EKS)["acc"], self.result(EKS)["metrics"]), ("0.7", {"acc": 0.7}))

    def test_an_import_that_was_cut_off_is_finished(self):
        self.write_tree()
        self.trainmeter("import", "old")
        records = self.result(OLD)["completeness"]["records"]
        for path in [
            max(self.store.glob(f"{OLD}/records/*.zst")),
            self.store / OLD / "result/result.json",
            self.store / OLD / "manifest.json",
        ]:
            path.unlink()
        self.assertIn(f"{OLD}: imported", self.trainmeter("import", "old").stdout.decode())
        self.assertEqual(self.result(OLD)["completeness"]["records"], records)
        self.check_runs()

    @minio.s3
    def test_from_s3(self):
        bucket = minio.new_bucket()
        for path, content in TREE.items():
            minio.request("PUT", f"{bucket}/results/{path}", content)
        self.trainmeter("import", f"s3://{bucket}/results", env=minio.variables())
        self.check_runs()
        self.assertEqual(len(minio.keys(bucket)), len(TREE))

    def test_neither_the_source_nor_another_run_is_written_into(self):
        self.write_tree()
        self.assertIn(
            b"--store", self.trainmeter("import", "old", "--store", "old/run2/../run1/experiments", code=1).stderr
        )
        self.trainmeter("run", "--run-id", OLD, "--", "true")
        done = self.trainmeter("import", "old", code=1)
        self.assertEqual((done.stdout.decode(), self.result(OLD)["status"]), (f"{EKS}: imported\n", "succeeded"))


class Files(Case):
    def test_an_attached_file_joins_the_metrics_and_changes_nothing_else(self):
        before = self.measure(stepping(20, loss=2.0), "--label", "model=bert,model_version=3")
        self.trainmeter("attach", "it", "-", input=b'{"f1": 0.91}')
        self.trainmeter("rebuild", "it")
        after = self.result()
        (added,) = after["completeness"]["sequences"].keys() - before["completeness"]["sequences"].keys()
        before["completeness"]["sequences"][added] = "1-1"
        before["completeness"]["records"] += 1
        self.assertEqual(after, {**before, "metrics": {"loss": 2.0, "f1": 0.91}})
        self.assertRegex(
            self.trainmeter("list", "--label", "model=bert").stdout.decode(), r"bert +3 +loss 2.000, f1 0.9100"
        )
        self.assertIn(b"not JSON", self.trainmeter("attach", "it", "-", input=b"0.91,", code=1).stderr)
        self.assertIn(b"no run", self.trainmeter("attach", "other", "-", input=b"{}", code=1).stderr)

    def test_a_collector_serves_a_runs_files_only_to_its_namespace(self):
        (self.folder / "tokens").write_text("token-of-team-a a\ntoken-of-team-b b\n")
        for team in "ab":
            (self.folder / team).write_text(f"token-of-team-{team}")
        collector, url = self.collector("--store", "kept", "--http", "127.0.0.1:0", "--token-file", "tokens")
        server = ["--server", self.http_url(collector)]
        self.trainmeter("run", "--collector", url, "--token-file", "a", "--run-id", "it", "--", "echo", "hello")
        self.trainmeter("attach", "it", "-", *server, "--token-file", "a", input=b'{"a": 1}')
        self.trainmeter("download", "it", "copy/it", *server, "--token-file", "a")
        self.assertEqual(
            json.loads(self.trainmeter("show", "it", "--store", "copy", "--json").stdout)["metrics"], {"a": 1}
        )
        self.trainmeter("verify", "--store", "copy")
        for command in (["download", "it", "stolen"], ["attach", "it", "-"], ["show", "it"]):
            self.assertIn(
                b"no run it", self.trainmeter(*command, *server, "--token-file", "b", input=b"{}", code=1).stderr
            )
