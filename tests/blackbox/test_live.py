"""Findings from real processes, `watch`, `/metrics`, and the index behind lists."""

import json
import os
import re
import shutil
import signal

import minio
from harness import ROOT, TRAINMETER, Case, findings, get, stepping, tier, wait_for
from proxy import Proxy
from standin import gpus, uuid

PROMTOOL = shutil.which("promtool")


class Live(Case):
    @tier("prometheus", PROMTOOL, "promtool")
    def test_a_hang_is_told_while_the_job_lives_and_the_job_is_left_alone(self):
        collector, url = self.collector("--http", "127.0.0.1:0")
        script = '"$@"; echo "waiting in all_reduce"; exec sleep 600'
        flags = ["--collector", url, "--run-id", "it", "--name", 'a"b\nc']
        job = self.start(
            TRAINMETER,
            "run",
            *flags,
            "--",
            "sh",
            "-c",
            script,
            "sh",
            *stepping(40, samples=8),
            env=gpus("healthy=1 gpus=4 idle=2"),
        )
        watch = self.start(TRAINMETER, "watch", "it", "--interval", "1s")
        hang = wait_for(
            lambda: (
                (self.store / "it/result/result.json").exists()
                and [one for one in self.result()["findings"] if one["kind"] == "hang"]
            ),
            "the hang",
        )[0]
        self.assertEqual(
            (hang["subject"], hang["evidence"]["last_output"], hang["evidence"]["last_step"]),
            (uuid(2), "waiting in all_reduce", 40),
        )

        scraped = get(f"{self.http_url(collector)}/metrics")
        self.call(PROMTOOL, "check", "metrics", input=scraped)
        self.assertRegex(scraped.decode(), r'trainmeter_run_findings\{kind="hang",.*run="it".*\} 1\n')
        self.assertRegex(
            scraped.decode(), r'trainmeter_run_throughput\{.*unit="samples/s",window="steady"\} (800|799\.9)'
        )
        self.assertRegex(
            scraped.decode(),
            r'(?s)collector_streams 1\n.*utilization_ratio\{[^}]*stat="min"\} 0\n'
            r".*last_step_age_seconds\{[^}]*\} [3-9]\d",
        )
        rules = ROOT / "kubernetes/chart/prometheus/alerts.yaml"
        # The cluster's tests look for the one that needs a cluster.
        for metric in set(re.findall(r"trainmeter_\w+", rules.read_text())) - {"trainmeter_unmeasured_pods"}:
            self.assertIn(f"# TYPE {metric} ", scraped.decode())
        self.call(PROMTOOL, "test", "rules", ROOT / "tests/fixtures/alerts-test.yaml")

        shown = b""
        while b"hang: " not in shown and watch.poll() is None:
            shown += os.read(watch.stdout.fileno(), 1 << 16)
        self.assertIsNone(job.poll())
        job.send_signal(signal.SIGTERM)
        self.finish(job, 143)
        self.assertIn("hang", findings(self.result()))
        self.assertRegex(
            (shown + self.finish(watch).stdout).decode(),
            r"(?s)800.0 samples/s.*step 40.*hang: .*worker-0 .* ██▁█ +0-96%.*it failed after",
        )
        self.assertNotIn(b"trainmeter_run_", get(f"{self.http_url(collector)}/metrics"))

    def test_faults_are_named_from_nvml_and_from_the_output(self):
        script = 'echo "n1:7:9 [0] NCCL INFO Channel 00/0 : 8[0] -> 0[0] [receive] via NET/Socket/0"; "$@"'
        result = self.measure(
            ["sh", "-c", script, "sh", *stepping(30, 0.1, loss="NaN")],
            "--interval",
            "200ms",
            env=gpus("healthy=1 gpus=4 slow=3 fault=xid on=1"),
        )
        named = [(finding["kind"], finding["subject"]) for finding in result["findings"]]
        self.assertEqual(named, [("xid", uuid(1)), ("nan_loss", "job"), ("slow_gpu", uuid(3)), ("nccl_sockets", "job")])
        self.assertIn(b"Xid 48: an uncorrectable memory error", self.last.stderr)

    def test_ranks_that_wait_for_a_dead_one_hang(self):
        flags = ["--collector", self.collector()[1], "--run-id", "it", "--agents", "2", "--rank"]
        waiting = self.start(TRAINMETER, "run", *flags, "0", "--", "sh", "-c", "echo ready; exec sleep 600")
        waiting.stdout.readline()
        self.trainmeter("run", *flags, "1", "--", "sh", "-c", '"$@"; exit 1', "sh", *stepping(40), code=1)
        wait_for(lambda: "hang" in findings(self.result()), "the hang")
        waiting.terminate()
        self.finish(waiting, 143)

    def test_a_job_that_has_moved_did_not_run_on_both_nodes_at_once(self):
        for node, driver, code in [(0, "550.1", 1), (1, "570.2", 0)]:
            job = ["sh", "-c", f"echo 'n:1:1 [0] NCCL INFO Using network Socket'; sleep 1; exit {code}"]
            env = {**gpus(f"healthy=1 driver={driver}", visible=str(node)), "TRAINMETER_NODE": f"node-{node}"}
            result = self.measure(job, env=env, code=code)
        self.assertEqual((len(result["gpus"]), findings(result)), (2, []))
        self.assertIn(b"only 1 at once", self.last.stderr)
        self.assertEqual([run["id"] for run in self.listed("--where", "gpus=1")], [result["id"]])

    def test_a_healthy_run_under_a_power_cap_has_no_finding(self):
        self.assertEqual(findings(self.measure(stepping(60, 0.1), "--interval", "200ms", env=gpus("healthy=1"))), [])

    def test_completions(self):
        script = self.trainmeter("completions", "bash").stdout.decode()
        asked = "COMP_WORDS=(trainmeter compare --tol); COMP_CWORD=2; "
        asked += '_trainmeter trainmeter --tol compare; echo "$COMPREPLY"'
        self.assertEqual(self.call("bash", input=f"{script}\n{asked}".encode()).stdout, b"--tolerance\n")


@minio.s3
class Index(Case):
    def test_a_list_does_not_read_each_run_and_is_never_stale(self):
        bucket, proxy = minio.new_bucket(), Proxy(minio.endpoint())
        self.addCleanup(proxy.close)
        result = self.measure(stepping(5))
        for number in range(1100):
            minio.request("PUT", f"{bucket}/run-{number}/result/result.json", json.dumps(result).encode())
        self.env |= {
            **minio.variables(),
            "AWS_ENDPOINT_URL": proxy.url,
            "TRAINMETER_STORE": f"s3://{bucket}",
        }

        def listed():
            proxy.requests = 0
            return {run["id"]: run["status"] for run in json.loads(self.trainmeter("list", "--json").stdout)}

        self.assertEqual((len(listed()), proxy.requests > 1100), (1100, True))
        # The index, the open runs, and two stretches each of folders and of stamps.
        self.assertEqual((len(listed()), proxy.requests), (1100, 6))
        self.trainmeter("run", "--run-id", "new", "--", "true")
        self.assertLess(proxy.requests, 100)
        stale = minio.request("GET", f"{bucket}/.trainmeter/index.v1.jsonl.zst")
        self.trainmeter("run", "--run-id", "new", "--", "false", code=1)
        self.trainmeter("delete", "run-7")
        for index in (stale, b"damaged"):
            minio.request("PUT", f"{bucket}/.trainmeter/index.v1.jsonl.zst", index)
            self.assertEqual((listed()["new"], "run-7" in listed()), ("failed", False))
