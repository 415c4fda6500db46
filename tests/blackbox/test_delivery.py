"""Records reach the store once, or are named in a gap, whatever stands in between."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import minio
from azurite import azure
from backends import InBucket, InDirectory
from harness import (
    AGENT,
    BRIEF_FLUSH,
    NOWHERE,
    PATIENCE_S,
    READERS,
    TRAINMETER,
    Case,
    children,
    namespaces,
    python,
    rate,
    readers,
    slow,
    stepping,
    wait_for,
)
from proxy import Proxy


def reasons(result):
    return [gap["reason"] for gap in result["completeness"]["gaps"]]


class Shipping(Case):
    def sidecar(self, url):
        return self.start(AGENT, "ship", "--follow", "--spool", "spool", "--collector", url)

    def writer(self, *flags, job, **options):
        return self.start(
            AGENT, "run", "--sidecar", "--spool", "spool", "--run-id", "it", *flags, "--", *job, **options
        )

    def segments(self):
        return sorted(self.folder.glob("spool/*/*.spool-v1"))

    def leave_a_spool(self, *flags, job):
        # A store that cannot be opened is given up at once, so no timeout is raced.
        nowhere = ["--store", "/proc/nowhere", f"--flush-timeout={PATIENCE_S}s"]
        self.trainmeter("run", *nowhere, "--spool", "spool", "--run-id", "it", *flags, "--", *job)

    def test_a_sidecar_delivers_as_the_job_goes_and_stops_only_when_told(self):
        sidecar = self.sidecar(self.collector()[1])
        writer = self.writer(job=["sh", "-c", 'cat; "$@"', "sh", *stepping(50, samples=8)], stdin=subprocess.PIPE)
        self.wait_for_status("running")
        self.assertIn(b"800.0 samples/s", self.finish(writer, input=b"").stderr)
        self.assertTrue(self.result()["completeness"]["complete"])
        wait_for(lambda: not list((self.folder / "spool").iterdir()), "the spool to be removed")
        self.assertIsNone(sidecar.poll())
        sidecar.terminate()
        self.finish(sidecar)

    def test_a_sidecar_reports_a_job_that_was_killed_with_its_agent(self):
        self.sidecar(self.collector()[1])
        writer = self.writer(job=["sh", "-c", "echo last words; exec sleep 600"])
        self.wait_for_status("running")
        wait_for(lambda: b"last words\n" in self.segments()[0].read_bytes(), "the output")
        (recorder,) = children(writer.pid, "record")
        for number, pid in [(signal.SIGSTOP, writer.pid), (signal.SIGKILL, recorder), (signal.SIGKILL, writer.pid)]:
            os.kill(pid, number)
        result = self.wait_for_status("failed")
        self.assertEqual((result["end_reason"], reasons(result)), ("killed", ["the agent was killed with the job"]))
        self.assertEqual(self.stored("it/output/worker-0.log"), b"last words\n")

    def test_a_sidecar_outlasts_an_outage_and_its_deadline_is_no_failure(self):
        sidecar = self.start(AGENT, "ship", "--follow", "--timeout", "1s", "--spool", "spool", "--collector", NOWHERE)
        self.assertIn(b"for the sidecar to deliver", self.finish(self.writer(job=stepping(20))).stderr)
        time.sleep(1.5)
        self.assertIsNone(sidecar.poll())
        sidecar.terminate()
        self.assertRegex(self.finish(sidecar).stderr, b"NOT STORED.*exit code 0.* 100.0 steps/s in steps 1 to 20")
        self.trainmeter("ship", "--spool", "spool")
        self.assertEqual(self.result()["steps"]["observed"], 20)

    def test_a_sidecar_passes_on_that_the_lead_has_succeeded(self):
        _, url = self.collector("--lease", "4s")
        self.sidecar(url)
        self.writer(job=["sleep", "600"])
        self.wait_for_status("running")
        self.call(AGENT, "run", "--collector", url, "--run-id", "it", "--lead", "--", "true")
        wait_for(lambda: list(self.folder.glob("spool/*/paused")), "the word to pause")
        wait_for(lambda: not (self.store / ".trainmeter/open/it").exists(), "the worker to pause")

    def test_ship_follows_a_living_job_that_cannot_deliver_and_leaves_one_that_can(self):
        for run, url in {"well": self.collector()[1], "it": NOWHERE}.items():
            flags = ["--collector", url, "--spool", "spool", "--run-id", run, BRIEF_FLUSH]
            agent = self.start(AGENT, "run", *flags, "--", "cat", stdin=subprocess.PIPE)
        wait_for(lambda: len(self.segments()) == 2 and list(self.folder.glob("spool/*/shipping")), "both spools")
        ship = self.start(TRAINMETER, "ship", "--spool", "spool", "--store", "other")
        wait_for((self.folder / "other/it").exists, "the first records")
        self.finish(agent, input=b"")
        self.assertRegex(self.finish(ship).stderr.decode(), "(?s)by another process.*still runs.*it succeeded")
        self.assertFalse((self.folder / "other/well").exists())

    def test_a_flipped_byte_costs_one_record_and_a_torn_tail_leaves_a_lost_run(self):
        self.leave_a_spool(job=stepping(50, samples=8))
        (path,) = self.segments()
        data = bytearray(path.read_bytes())
        data[data.index(b"events", len(data) // 2)] ^= 1
        path.write_bytes(data[:-3])
        self.trainmeter("ship", "--spool", "spool")
        result = self.result()
        self.assertEqual(
            (result["status"], reasons(result)),
            ("lost", ["1 records never reached the store", "the agent went silent"]),
        )
        self.assert_near(rate(result, "samples/s")["steady"], 800, 0.001)

    def test_a_spool_that_cannot_be_read_or_delivered_is_kept(self):
        self.leave_a_spool(job=["true"])
        (path,) = self.segments()
        down = ["--collector", NOWHERE, "--timeout", "3s"]
        self.assertIn(b"is kept: cannot deliver", self.call(AGENT, "ship", "--spool", "spool", *down, code=1).stderr)
        path.write_bytes(bytes(400) + path.read_bytes()[400:])
        self.assertIn(b"its start is damaged", self.trainmeter("ship", "--spool", "spool", code=1).stderr)
        path.rename(path.with_suffix(".spool-v2"))
        self.assertIn(b"newer trainmeter", self.trainmeter("ship", "--spool", "spool", code=1).stderr)

    def test_a_full_spool_keeps_its_size_and_every_step_and_names_the_output_it_shed(self):
        job = ["sh", "-c", 'head -c 3000000 /dev/urandom; "$@"', "sh", *stepping(100)]
        self.leave_a_spool("--spool-size", "256KiB", job=job)
        self.assertLessEqual(sum(path.stat().st_size for path in self.segments()), 256 << 10)
        self.trainmeter("ship", "--spool", "spool")
        result = self.result()
        gaps = {(gap["kind"], gap["reason"]) for gap in result["completeness"]["gaps"]}
        self.assertEqual((result["steps"]["observed"], gaps), (100, {("output", "spool full")}))

    def test_a_huge_environment_does_not_cost_the_run(self):
        env = {f"BIG_{number}": "x " * 50_000 for number in range(16)}
        result = self.measure(["true"], "--label", "a=b", env=env)
        self.assertEqual((result["labels"], result["completeness"]["complete"]), ({"a": "b"}, True))


class Replicas:
    """On NFS, each `client` is a mount of its own."""

    nodes = 16

    def client(self, _index):
        return []

    def test_agents_move_between_two_replicas_and_every_run_is_in_the_report(self):
        replicas = [self.collector("--lease", "8s", *self.client(index)) for index in range(2)]
        urls = [url for _, url in replicas]
        job = ["sh", "-c", '"$@"; cat', "sh", *stepping(100, samples=8)]
        flags = ["--run-id", "key:1", "--agents", "2", "--flush-timeout", "100s"]
        agents = [
            self.start(AGENT, "run", "--collector", ",".join(urls), *flags, "--", *job, stdin=subprocess.PIPE)
            for _ in urls
        ]
        others = [
            self.start(AGENT, "run", "--collector", url, "--flush-timeout", "100s", "--", "true") for url in urls * 2
        ]
        for agent in others:
            self.finish(agent)
        for index, (process, url) in enumerate(replicas):
            process.terminate()
            self.finish(process)
            self.collector("--lease", "8s", *self.client(index), port=url.rpartition(":")[2])
        for agent in agents:
            agent.stdin.close()
        for agent in agents:
            agent.stdin = None
            self.finish(agent)
        wait_for(lambda: not any("/open/" in path for path in self.paths()), "the runs to be closed")
        (result,) = [
            run for run in json.loads(self.trainmeter("list", "--json", "--whole").stdout) if run["steps"]["observed"]
        ]
        self.assertEqual(
            (result["status"], len(result["attempts"]), result["steps"]["observed"], reasons(result)),
            ("succeeded", 2, 100, []),
        )
        self.assertEqual(self.stored("report.csv").count(b",succeeded,"), 5)
        self.trainmeter("verify")

    def test_a_large_run_outlives_its_collectors_and_whatever_befalls_its_checkpoint(self):
        def start(index, port=0):
            return self.collector("--lease", "4s", *self.client(index), port=port)

        def sealed_parts():
            return {path for path in self.paths() if re.search(r"/steps/part-\d+-\w+\.parquet$", path)}

        (collector, url), checkpoint = start(0), "it/recovery/checkpoint.trainmeter.zst"
        job = python("""
            import os, select, sys
            print(*(os.urandom(4).hex() for _ in range(300_000)), flush=True)
            events, step = open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1), 0
            while not select.select([sys.stdin], [], [], 0.2)[0]:
                print('{"step": %d}' % (step := step + 1), file=events)
            print(step)
        """)
        with (self.folder / "printed").open("wb") as printed:
            flags = ["--collector", url, "--run-id", "it", "--flush-timeout", "100s"]
            agent = self.start(AGENT, "run", *flags, "--", *job, stdin=subprocess.PIPE, stdout=printed)
        wait_for(lambda: sealed_parts() and checkpoint in self.paths(), "tables while the run goes on")
        first = self.stored(checkpoint)
        wait_for(lambda: self.stored(checkpoint) != first, "another seal")
        for index, spoilt in enumerate([first, first[: len(first) // 2], None]):
            collector.kill()
            self.remove(checkpoint) if spoilt is None else self.put(checkpoint, spoilt)
            before = self.result()["completeness"]["records"]
            collector, _ = start((index + 1) % 2, url.rpartition(":")[2])
            wait_for(lambda before=before: self.result()["completeness"]["records"] > before, "the takeover")
        self.finish(agent, input=b"")
        wait_for(lambda: not any("/open/" in path for path in self.paths()), "the run to be closed")
        self.trainmeter("verify")
        result, steps = self.result(), int((self.folder / "printed").read_bytes().split()[-1])
        self.assertEqual((result["steps"]["observed"], reasons(result), bool(sealed_parts())), (steps, [], True))
        self.trainmeter("rebuild", "it")
        self.assertEqual(self.result(), result)

    def srun(self, job, restarts):
        slurm = {
            "SLURM_JOB_ID": "41",
            "SLURM_STEP_ID": "0",
            "SLURM_STEP_NUM_TASKS": str(self.nodes),
            "SLURM_RESTART_COUNT": restarts,
        }
        return [
            self.start(
                *[TRAINMETER, "run", f"--flush-timeout={PATIENCE_S - 20}s", *self.client(rank % 2)],
                *["--", "sh", "-c", job],
                env={**slurm, "SLURM_PROCID": str(rank), "TRAINMETER_NODE": f"node-{rank}"},
            )
            for rank in range(self.nodes)
        ]

    def test_nodes_with_no_service_are_one_run_and_a_requeue_is_an_attempt(self):
        for restarts, code in [(None, 143), ("1", 0)]:
            for agent in self.srun(f"exit {code}", restarts):
                said = self.finish(agent, code).stderr
                self.assertIn(b"  files ", said, "it ended without a summary")
        (run,) = {path.split("/")[0] for path in self.paths()} - {".trainmeter", "report.csv"}
        result = self.result(run)
        # Agents in an emulator can be too slow for their GPU probes.
        gaps = [gap for gap in result["completeness"]["gaps"] if gap["kind"] != "gpu"]
        self.assertEqual((result["status"], len(result["attempts"]), gaps), ("succeeded", 2 * self.nodes, []))
        self.assertEqual(self.stored("report.csv").count(b",succeeded,"), 1)
        self.trainmeter("verify")

    def test_show_ends_a_run_that_no_collector_is_left_to_end(self):
        agent = self.start(TRAINMETER, "run", "--run-id", "it", *self.client(0), "--", "sleep", "600")
        self.wait_for_status("running")
        agent.send_signal(signal.SIGSTOP)
        os.kill(*children(agent.pid, "record"), signal.SIGKILL)
        agent.kill()
        self.assertIn(b"running", self.trainmeter("show", "it", *self.client(1)).stdout)
        time.sleep(2.1)
        self.assertIn(b"was lost", self.trainmeter("show", "it", "--lease", "2s", *self.client(1)).stdout)
        self.assertEqual((self.result()["status"], b"\nit,sleep,lost," in self.stored("report.csv")), ("lost", True))
        self.trainmeter("verify")


class ReplicasInDirectory(Replicas, InDirectory, Case):
    def test_a_run_that_fell_silent_while_the_collector_was_down_is_lost_and_then_revised(self):
        first, url = self.collector("--lease", "2s")
        flags = ["--collector", url, "--run-id", "it", BRIEF_FLUSH]
        agent = self.start(
            AGENT, "run", *flags, "--", "sh", "-c", '"$@"; cat; echo late', "sh", *stepping(20), stdin=subprocess.PIPE
        )
        wait_for(
            lambda: b"1 to 20" in self.finish(self.start("sh", "-c", '"$0" show it; true', TRAINMETER)).stdout,
            "the steps",
        )
        first.kill()
        self.finish(agent, input=b"")
        _, url = self.collector("--lease", "2s")
        self.assertEqual(self.wait_for_status("lost")["steps"]["observed"], 20)
        self.assertNotIn(b"warning", self.call(AGENT, "ship", "--spool", "tmp", "--collector", url).stderr)
        self.assertEqual((self.result()["status"], reasons(self.result())), ("succeeded", []))
        self.assertEqual(self.stored("it/output/worker-0.log"), b"late\n")

    def test_a_replica_repairs_what_a_stale_or_dead_one_left(self):
        self.trainmeter("run", "--run-id", "it", "--", "false", code=1)
        stale = self.stored("it/result/result.json")
        self.measure(["true"])
        before = {path: self.stored(path) for path in self.paths() if not path.startswith(".trainmeter/index")}
        self.put("it/result/result.json", stale)
        self.put(".trainmeter/open/it", b"")
        self.remove("report.csv")
        self.put("broken/records/0-x.v9.pb.zst", b"")
        self.put(".trainmeter/open/broken", b"")
        self.collector("--lease", "2s")
        wait_for(
            lambda: not (self.store / ".trainmeter/open/it").exists() and "report.csv" in self.paths(), "the repair"
        )
        self.assertEqual({path: self.stored(path) for path in before}, before)

    def test_a_long_run_is_packed_as_it_goes(self):
        _, url = self.collector("--lease", "2s")
        job = [
            "sh",
            "-c",
            'until ls trainmeter-runs/it/records | grep -q -- "-p1[.]"; do sleep 0.2; done; "$@"',
            "sh",
            *stepping(30),
        ]
        agent = self.start(AGENT, "run", "--collector", url, "--run-id", "it", "--lead", "--", *job)
        for rank in range(1, 21):
            self.call(
                AGENT, "run", "--collector", url, "--run-id", "it", "--agents", "21", "--rank", str(rank), "--", "true"
            )
        self.finish(agent)
        result = self.result()
        self.assertEqual((len(result["attempts"]), result["steps"]["observed"], reasons(result)), (21, 30, []))


class BucketReplicas(Replicas):
    def behind_a_proxy(self, *flags):
        way = Proxy(self.service.endpoint())
        self.addCleanup(way.close)
        return way, *self.collector(*flags, env=self.variables(way.url))

    def test_nothing_is_acknowledged_while_the_store_hangs_and_sigterm_has_a_deadline(self):
        way, collector, url = self.behind_a_proxy("--drain-timeout", "1s")
        way.set_fault("stall")
        flags = ["--collector", url, "--run-id", "it", "--spool", "spool", BRIEF_FLUSH]
        self.assertIn(b"the records are kept", self.call(AGENT, "run", *flags, "--", *stepping(20)).stderr)
        stalled = way.stalled
        self.start(AGENT, "run", "--collector", url, "--", "sleep", "600")
        wait_for(lambda: way.stalled > stalled, "a request that hangs")
        collector.terminate()
        self.finish(collector)
        self.assertEqual(self.paths(), [])

        # Had a record been acknowledged, the spool would no longer have it.
        self.trainmeter("ship", "--spool", "spool", "--store", "other")
        result = json.loads(self.trainmeter("show", "it", "--store", "other", "--json").stdout)
        self.assertEqual((result["steps"]["observed"], result["completeness"]["complete"]), (20, True))


@minio.s3
class ReplicasInBucket(BucketReplicas, InBucket, Case):
    pass


class Chaos(Case):
    @minio.s3
    @readers
    @namespaces
    def test_a_few_rounds(self):
        self.assert_rounds_pass()

    @slow
    @azure
    @readers
    @namespaces
    def test_a_few_rounds_on_azures_emulator(self):
        self.assert_rounds_pass("--azure")

    def assert_rounds_pass(self, *flags):
        script = Path(__file__).with_name("chaos.py")
        done = subprocess.run(
            ["unshare", "-rm", READERS, "-B", script, "--rounds", "18", *flags],
            stdout=subprocess.PIPE,
            stderr=sys.stderr,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stdout)
        self.assertEqual(json.loads(done.stdout)["rounds_passed"], 18)
