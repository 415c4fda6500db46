"""Whatever may pass is tried again: a busy store, a renewed token, a proxy's ways."""

import subprocess

import minio
import nginx
from backends import InBucket
from harness import AGENT, TRAINMETER, Case, stepping, tier
from proxy import Proxy
from test_access import TOKENS, Guarded


@minio.s3
class BusyStore(InBucket, Case):
    def test_a_store_that_is_busy_or_away_at_the_start_gets_the_whole_run(self):
        way = Proxy(self.env["AWS_ENDPOINT_URL"])
        self.addCleanup(way.close)
        for run, fault in enumerate(["503", "refuse"]):
            way.set_fault(fault)
            flags = ["--run-id", f"r{run}", "--flush-timeout", "60s"]
            agent = self.start(TRAINMETER, "run", *flags, "--", *stepping(20), env={"AWS_ENDPOINT_URL": way.url})
            self.assertIn(b"trying again", agent.stderr.readline())
            way.set_fault(None)
            self.finish(agent)
            self.assertEqual(self.result(f"r{run}")["steps"]["observed"], 20)


class Tokens(Guarded):
    def test_a_job_that_ends_just_after_its_token_was_renewed_is_stored(self):
        self.serve("--lease", "2s")
        flags = ["--collector", self.url, "--token-file", "red", "--run-id", "it"]
        agent = self.start(AGENT, "run", *flags, "--", "cat", stdin=subprocess.PIPE)
        self.wait_for_status("running")
        (self.folder / "tokens").write_text(f"{TOKENS['stranger']} red\n")
        self.assertIn(b"does not know this token", agent.stderr.readline())
        (self.folder / "red").write_text(TOKENS["stranger"])
        self.assertIn(b"succeeded", self.finish(agent).stderr)

    def test_an_id_that_is_deleted_and_used_again_is_its_new_writers(self):
        self.serve()
        first_replica = self.url
        for run in ("again", "taken"):
            self.run_as("red", "--run-id", run)
            self.trainmeter("delete", run)
        self.assertNotIn(b"warning", self.run_as("red", "--run-id", "again"))
        self.assertEqual(self.result("again")["namespace"], "red")
        self.serve()
        self.run_as("blue", "--run-id", "taken")
        self.url = first_replica
        self.assertIn(b"taken outside", self.run_as("red", "--run-id", "taken", "--flush-timeout=4s"))
        self.assertEqual((self.result("taken")["namespace"], len(self.result("taken")["attempts"])), ("blue", 1))


@tier("nginx", nginx.NGINX, "nginx")
class Nginx(Case):
    def test_a_run_goes_through_it_with_its_default_limits(self):
        address = self.collector()[1].removeprefix("http://")
        port = nginx.serve(self, f"http2 on; location / {{ grpc_pass {address}; }}")
        # More than the 1 MiB that nginx allows a request.
        job = ["sh", "-c", 'head -c 3000000 /dev/urandom | od -An -tx8; "$@"', "sh", *stepping(100)]
        flags = ["--collector", f"127.0.0.1:{port}", "--run-id", "it", "--flush-timeout", "60s"]
        done = self.call(AGENT, "run", *flags, "--", *job)
        self.assertEqual((self.result()["steps"]["observed"], self.result()["completeness"]["gaps"]), (100, []))
        self.assertTrue(self.stored("it/output/worker-0.log") == done.stdout)
