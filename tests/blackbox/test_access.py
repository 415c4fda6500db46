"""TLS, tokens, namespaces and limits."""

import base64
import http.client
import json
import re
import shutil
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

from harness import AGENT, BRIEF_FLUSH, Case, certificate, openssl, stepping, tier, tool, wait_for

GRPCURL = tool("services/bin/grpcurl")
TOKENS = {name: f"s3cret-of-{name}-0123456789" for name in ("admin", "red", "blue", "stranger")}


class Guarded(Case):
    def setUp(self):
        super().setUp()
        for name, token in TOKENS.items():
            (self.folder / name).write_text(f"\ufeff{token}\r\n")
        (self.folder / "tokens").write_text("# who may\n{admin}\n{red} red\n{blue} blue\n".format(**TOKENS))

    def serve(self, *flags):
        self.process, self.url = self.collector("--token-file", "tokens", "--http", "127.0.0.1:0", *flags)
        self.http = re.search(r"HTTP on (\S+)", self.process.log.read_text())[1]

    def run_as(self, who, *flags, job=("true",)):
        return self.call(
            AGENT, "run", "--collector", self.url, *(["--token-file", who] if who else []), *flags, "--", *job
        ).stderr

    def get(self, path, who=None, trusting=None):
        context = ssl.create_default_context(cafile=trusting)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        headers = {"Authorization": f"Bearer {TOKENS[who]}"} if who else {}
        try:
            with opener.open(
                urllib.request.Request(f"{'https' if trusting else 'http'}://{self.http}{path}", None, headers)
            ) as answer:
                return answer.status, answer.read()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, refusal.read()


class Tokens(Guarded):
    def test_a_stranger_is_told_why_and_writes_and_reads_nothing(self):
        self.serve()
        for who, cause in [(None, "--token-file"), ("stranger", "does not know this token"), ("absent", "cannot read")]:
            stderr = self.run_as(who, "--run-id", "it")
            self.assert_one_warning(stderr, cause)
            self.assertIn(b"the records are kept", stderr)
        self.assertEqual([path for path in self.store.rglob("*") if path.is_file()], [])
        self.assertEqual([self.get("/api/v1/runs", who)[0] for who in (None, "stranger", "red")], [401, 401, 200])
        self.assertEqual(self.get("/healthz"), (200, b"ok\n"))
        self.call(AGENT, "ship", "--spool", "tmp", "--collector", self.url, "--token-file", "red")
        self.assertEqual(len(json.loads(self.get("/api/v1/runs/it", "red")[1])["attempts"]), 3)

    def test_a_namespace_can_neither_write_nor_read_anothers_runs(self):
        self.serve()
        for who in ("red", "admin"):
            self.run_as(who, "--run-id", f"of-{who}")
        # A new collector knows only what the store says.
        for _ in range(2):
            for run in ("of-red", "of-admin"):
                self.assert_one_warning(self.run_as("blue", "--run-id", run), "outside this token's namespace")
                self.assertEqual(len(self.result(run)["attempts"]), 1)
                status, body = self.get(f"/api/v1/runs/{run}", "blue")
                self.assertEqual((status, body.replace(run.encode(), b"none")), self.get("/api/v1/runs/none", "blue"))
            self.process.kill()
            self.serve()
        for who in ("red", "blue"):
            self.run_as(who, "--run-id", "slurm:7")
        seen = {
            who: [run.get("namespace") for run in json.loads(self.get("/api/v1/runs", who)[1])]
            for who in ("red", "blue", "admin")
        }
        self.assertEqual((seen["red"], seen["blue"], len(seen["admin"])), (["red", "red"], ["blue"], 4))

    def test_a_namespace_cannot_take_a_folder_of_other_peoples_files(self):
        (self.store / "old/config").mkdir(parents=True)
        (self.store / "old/config/notes").write_text("private")
        self.serve()
        self.assert_one_warning(self.run_as("blue", "--run-id", "old"), "outside this token's namespace")
        self.assertEqual(self.get("/api/v1/runs/old/files/config/notes", "blue")[0], 404)

    @tier("grpcurl", GRPCURL, "grpcurl")
    def test_deriving_is_reading(self):
        self.serve()
        self.run_as("red", "--run-id", "it")
        call = [
            "-plaintext",
            "-d",
            '{"run_id": "it"}',
            self.url.removeprefix("http://"),
            "trainmeter.v1.Collector/Derive",
        ]
        not_found, unauthenticated = 64 + 5, 64 + 16
        for who, code in [("red", 0), ("admin", 0), ("blue", not_found), ("stranger", unauthenticated)]:
            self.call(GRPCURL, "-H", f"authorization: bearer {TOKENS[who]}", *call, code=code)

    def test_a_token_is_replaced_under_a_running_job(self):
        self.serve("--lease", "2s")
        flags = ["--collector", self.url, "--token-file", "red", "--run-id", "it"]
        agent = self.start(AGENT, "run", *flags, "--", "cat", stdin=subprocess.PIPE)
        self.wait_for_status("running")
        (self.folder / "tokens").write_text(f"{TOKENS['stranger']} red\n")
        self.wait_for_status("lost")
        (self.folder / "tokens").write_text("a mistake of three\n")
        wait_for(lambda: "line 1: expected" in self.process.log.read_text(), "the warning")
        shutil.copy(self.folder / "stranger", self.folder / "red")
        self.finish(agent, input=b"")
        self.assertEqual((self.result()["status"], self.result()["completeness"]["complete"]), ("succeeded", True))

    def test_no_token_is_in_a_log_a_result_or_the_jobs_environment(self):
        self.serve()
        said = self.run_as("stranger") + self.run_as("tokens") + self.run_as("red", "--run-id", "it", job=["env"])
        said += self.process.log.read_bytes() + self.get("/api/v1/runs", "stranger")[1]
        files = [*self.store.rglob("*"), *(self.folder / "tmp").rglob("*")]
        self.assertIn(b"TRAINMETER_TOKEN_FILE=/", self.stored("it/output/worker-0.log"))
        self.assertNotIn(b"s3cret", said + b"".join(path.read_bytes() for path in files if path.is_file()))

    def test_an_open_address_needs_tokens_and_a_bad_file_stops_the_start(self):
        for flags in (["--listen", "0.0.0.0:0"], ["--listen", "127.0.0.1:0", "--http", "0.0.0.0:0"]):
            self.assertIn(b"--token-file", self.trainmeter("collector", *flags, code=2).stderr)
        (self.folder / "tokens").write_text("s3cret,red\n")
        stderr = self.trainmeter("collector", "--listen", "127.0.0.1:0", "--token-file", "tokens", code=1).stderr
        self.assertTrue(b"tokens: line 1" in stderr and b"s3cret" not in stderr, stderr)


@openssl
class Tls(Guarded):
    def setUp(self):
        super().setUp()
        self.ca, self.cert, self.key = certificate(self.folder, "first")
        self.serve("--tls-cert", self.cert, "--tls-key", self.key)
        self.plain, self.url = self.url, self.url.replace("http", "https")

    def test_both_ports_speak_it_and_a_mute_client_holds_up_nobody(self):
        with socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2]))):
            self.assertIn(b"800.0 samples/s", self.run_as("red", "--ca-file", self.ca, job=stepping(30, samples=8)))
        self.assertEqual(len(json.loads(self.get("/api/v1/runs", "red", trusting=self.ca)[1])), 1)
        self.assertRaises((OSError, http.client.HTTPException), self.get, "/healthz")

    def test_an_agent_says_what_is_wrong(self):
        other = certificate(self.folder, "other")[0]
        without_tls = self.collector()[1].replace("http", "https")
        for url, flags, words in [
            (self.url, ["--ca-file", other], "--ca-file"),
            (self.url, ["--ca-file", self.key], "holds no PEM certificate"),
            (self.plain, [], "starts with https://"),
            (without_tls, ["--ca-file", self.ca], "starts with http://"),
        ]:
            command = [AGENT, "run", "--collector", url, "--token-file", "red", BRIEF_FLUSH, *flags, "--", "cat"]
            agent = self.start(*command, stdin=subprocess.PIPE, bufsize=0)
            while_it_runs = agent.stderr.readline()
            self.assert_one_warning(while_it_runs + self.finish(agent, input=b"").stderr, words)

    def test_a_new_certificate_is_served_once_its_key_is_there_too(self):
        ca, cert, key = certificate(self.folder, "second")
        cert.replace(self.cert)
        wait_for(lambda: "does not fit" in self.process.log.read_text(), "the warning")
        self.assertEqual(self.get("/healthz", trusting=self.ca)[0], 200)
        key.replace(self.key)
        wait_for(lambda: " again" in self.process.log.read_text(), "the new certificate")
        self.assertEqual(self.get("/healthz", trusting=ca)[0], 200)
        self.assertIn(b"succeeded", self.run_as("red", "--ca-file", ca))


def field(number, body):
    """A protobuf field that holds bytes or a message."""

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(body)) + body


class Limits(Case):
    @tier("grpcurl", GRPCURL, "grpcurl")
    def test_each_is_refused_by_name_after_the_good_batch_and_hurts_no_other_agent(self):
        _, url = self.collector()
        agent = self.start(AGENT, "run", "--collector", url, "--run-id", "it", "--", "cat", stdin=subprocess.PIPE)

        def batch(sequence, payload):
            records = [{"sequence": sequence, "payload": base64.b64encode(payload).decode()}]
            return json.dumps({"source": {"run_key": "big"}, "records": records, "urgent": True})

        labels = b"".join(field(5, field(1, b"%d" % number)) for number in range(257))
        invalid, out_of_range = 64 + 3, 64 + 11
        for payload, code, words in [
            (field(1, labels), invalid, "257 labels, and the limit is 256"),
            (field(8, field(1, b"") * 257), invalid, "257 GPUs of one agent"),
            (field(14, field(1, b"x" * 200_000)), invalid, "bytes from one line"),
            (field(5, field(2, bytes(2 << 20))), invalid, "bytes in a record"),
            (bytes(5 << 20), out_of_range, "the limit is: 4194304"),
        ]:
            call = [GRPCURL, "-plaintext", "-d", "@", url.removeprefix("http://"), "trainmeter.v1.Collector/Stream"]
            done = self.call(*call, input=(batch(1, field(3, b"")) + batch(2, payload)).encode(), code=code)
            self.assertIn(words, done.stderr.decode())
            self.assertEqual(done.stdout.count(b"sequence"), 1)
        self.assertNotIn(b"warning", self.finish(agent, input=b"").stderr)
        self.assertTrue(self.result()["completeness"]["complete"])

    def test_an_agent_too_many_is_told_once_and_keeps_its_records(self):
        _, url = self.collector("--max-agents", "1")
        flags = ["--collector", url, "--run-id", "it", "--agents", "2", "--flush-timeout", "1000s"]
        self.call(AGENT, "run", *flags, "--", "true")
        stderr = self.call(AGENT, "run", *flags, "--", "true").stderr
        self.assert_one_warning(stderr, "--max-agents")
        self.assertIn(b"the records are kept", stderr)

    def test_too_many_labels_stop_the_job_before_it_starts(self):
        labels = ",".join(f"l{number}=x" for number in range(257))
        self.assertIn(
            b"the limit is 256", self.trainmeter("run", "--label", labels, "--", "echo", "ran", code=2).stderr
        )
