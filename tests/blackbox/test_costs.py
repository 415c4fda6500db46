"""What a run costs follows its new data only. These count requests and writings, and time nothing."""

import json
import time

import minio
from backends import InBucket, InDirectory
from harness import AGENT, BINARIES, TRAINMETER, Case, get, readers, wait_for
from proxy import Proxy

LOAD = BINARIES / "trainmeter-load"


class Suite:
    def load(self, url, seconds, *flags):
        """8 GPUs. Returns the number of records."""
        flags = ["--agents", "1", "--seconds", str(seconds), "--batch-seconds", "500", *flags]
        return json.loads(self.call(LOAD, "--collector", url, *flags).stdout)["records"]

    def wait_until_closed(self):
        wait_for(lambda: not any("/open/" in path for path in self.paths()), "the runs to be closed")


class OnDirectory(Suite, InDirectory, Case):
    @readers
    def test_tables_can_be_queried_while_the_run_goes_on_and_are_whole_at_its_end(self):
        _, url = self.collector("--lease", "8s")
        self.load(url, 20_000, "--endless")
        rows = "select count(*), count(distinct (uuid, time)) from 'trainmeter-runs/it/metrics/gpu/*.parquet'"
        lead = self.start(AGENT, "run", "--collector", url, "--run-id", "it", "--lead", "--", "sleep", "600")
        wait_for(lambda: list(self.store.glob("it/metrics/gpu/*.parquet")), "a part")
        self.assertEqual((self.query(rows)[0][0] > 0, self.result()["status"]), (True, "running"))
        parts = {path: path.stat().st_mtime_ns for path in self.store.glob("it/metrics/gpu/*.parquet")}
        lead.terminate()
        self.finish(lead, 143)
        self.wait_until_closed()
        self.assertEqual(self.query(rows), [[160_000, 160_000]])
        self.assertEqual({path: path.stat().st_mtime_ns for path in parts}, parts, "the end wrote them again")

        self.trainmeter("archive", "--to", "vault")
        self.assertEqual(list(self.folder.glob("vault/it/recovery/*")), [])
        self.trainmeter("rebuild", "it")
        self.assertEqual(self.query(rows), [[160_000, 160_000]])
        self.trainmeter("archive", "--to", "vault", "--move")
        self.assertEqual(self.query(rows.replace("trainmeter-runs", "vault")), [[160_000, 160_000]])
        self.assertFalse((self.store / "it").exists())
        self.trainmeter("verify", "--store", "vault")

    def test_a_worker_that_outlives_a_failed_lead_does_not_have_the_files_written_again(self):
        _, url = self.collector("--lease", "6s")
        flags = ["--collector", url, "--run-id", "it"]
        worker = self.start(AGENT, "run", *flags, "--rank", "1", "--", "sleep", "600")
        self.wait_for_status("running")
        self.call(AGENT, "run", *flags, "--role", "launcher", "--lead", "--", "false", code=1)
        manifests, before = set(), self.result()["completeness"]["records"]

        def segments():
            manifests.add(self.stored("it/manifest.json"))
            return len(list(self.store.glob("it/records/*.zst")))

        first = segments()
        wait_for(lambda: segments() >= first + 5, "five more segments")
        self.assertLessEqual(len(manifests), 2)
        worker.terminate()
        self.finish(worker, 143)
        self.assertGreater(self.result()["completeness"]["records"], before + 5)
        self.trainmeter("verify")

    def test_runs_that_end_in_a_large_store_all_reach_the_report_and_no_other_is_read(self):
        result = json.dumps(self.measure(["true"], "--label", f"long={'x' * 500}")).encode()
        for number in range(300):
            self.put(f"old-{number}/result/result.json", result)
        self.measure(["true"])
        # A rewriting of all rows would drop this one.
        self.put("old-7/result/result.json", b"{}")
        _, url = self.collector()
        ways = [[TRAINMETER, "run"], [AGENT, "run", "--collector", url]]
        agents = [
            self.start(*ways[number % 2], "--run-id", f"new-{number}", "--label", f"own{number}=1", "--", "true")
            for number in range(12)
        ]
        for agent in agents:
            self.finish(agent)
        self.wait_until_closed()
        report = self.stored("report.csv")
        self.assertEqual((report.count(b"\nnew-"), report.count(b"\nold-"), report.count(b"labels.own")), (12, 300, 12))
        self.trainmeter("delete", "old-8")
        self.assertEqual(self.stored("report.csv").count(b"\nold-"), 298)


class BucketSuite(Suite):
    def setUp(self):
        super().setUp()
        self.proxy = Proxy(self.service.endpoint())
        self.addCleanup(self.proxy.close)
        self.env |= self.variables(self.proxy.url)

    def requests(self, work):
        before = self.proxy.requests
        work()
        return self.proxy.requests - before

    def test_a_page_costs_the_same_few_requests_however_long_the_run_was(self):
        counts = []
        for seconds in (100, 40_000):
            store = f"{self.env['TRAINMETER_STORE']}/{seconds}"
            collector, url = self.collector("--store", store, "--http", "127.0.0.1:0", "--lease", "1h")
            self.load(url, seconds, "--series", "4")
            self.wait_until_closed()
            time.sleep(1)
            counts.append(self.requests(lambda collector=collector: get(f"{self.http_url(collector)}/runs/it")))
            collector.kill()
        self.assertLessEqual(counts[1], counts[0] + 2)
        self.assertLess(counts[0], 15)

    def test_agents_with_no_service_cost_requests_in_proportion(self):
        def job(size):
            flags = ["--run-id", f"of-{size}", "--agents", str(size), "--flush-timeout", "100s", "--rank"]
            # They end one after another, rank 0 first.
            jobs = [[*flags, str(rank), "--", "sleep", str(rank / 10)] for rank in range(size)]
            for agent in [self.start(TRAINMETER, "run", *job) for job in jobs]:
                self.assertNotIn(b"warning", self.finish(agent).stderr)
            result = self.result(f"of-{size}")
            self.assertEqual((result["status"], len(result["attempts"])), ("succeeded", size))

        few, many = (self.requests(lambda size=size: job(size)) / size for size in (10, 40))
        self.assertLess(many, 1.5 * few)
        self.trainmeter("verify")


@minio.s3
class OnS3(BucketSuite, InBucket, Case):
    pass
