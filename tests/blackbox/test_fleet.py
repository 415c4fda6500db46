"""`usage` and `nodes`, of runs on stand-in GPUs."""

import calendar
import csv
import io
import json
import shutil
import time

from harness import ROOT, TRAINMETER, Case, stepping
from standin import gpus
from test_access import Guarded


class Usage(Case):
    def usage(self, *flags):
        return json.loads(self.trainmeter("usage", "--json", *flags).stdout)

    def test_an_idle_gpu_costs_nothing_while_its_job_waits_for_a_requeue(self):
        env = gpus("healthy=1 gpus=4 idle=3")
        self.measure(["false"], env=env, code=1)
        time.sleep(2)
        result = self.measure(stepping(140, 0.05), "--interval", "200ms", env=env)
        (cost,) = (found["cost"] for found in result["findings"] if found["kind"] == "idle_gpu")
        held_s = sum(to_s - from_s for from_s, to_s in (attempt["span_s"] for attempt in result["attempts"]))
        self.assertAlmostEqual(3600 * cost["gpu_hours"], held_s, delta=0.05)
        self.assertAlmostEqual(cost["share"], 0.25, places=3)

    def test_an_idle_gpu_costs_nothing_while_its_job_had_other_gpus_of_the_node(self):
        settings = "healthy=1 gpus=4 idle=3"
        self.measure(["sh", "-c", "sleep 2; false"], env=gpus(settings, "0,1"), code=1)
        result = self.measure(stepping(140, 0.05), "--interval", "200ms", env=gpus(settings, "2,3"))
        self.assertEqual([gpu["attempts"] for gpu in result["gpus"]], [[0], [0], [1], [1]])
        from_s, to_s = result["attempts"][1]["span_s"]
        (cost,) = (found["cost"] for found in result["findings"] if found["kind"] == "idle_gpu")
        for hours in (cost["gpu_hours"], self.usage()["total"]["idle_gpu_hours"]):
            self.assertAlmostEqual(3600 * hours, to_s - from_s, delta=0.05)

    def test_hours_are_those_of_attempts_and_losses_and_gaps_are_named(self):
        def run(name, team, job, settings="healthy=1", code=0):
            flags = ["--run-id", name, "--label", f"team={team}", "--interval", "200ms"]
            return self.start(TRAINMETER, "run", *flags, "--", *job, env=gpus(settings) if settings else {}), code

        idle = run("idle", "b", stepping(140, 0.05), "healthy=1 gpus=4 idle=3")
        self.finish(*run("requeued", "a", ["sh", "-c", "sleep 1; exit 1"], code=1))
        self.finish(*run("failed", "c", ["sh", "-c", "sleep 1; exit 1"], code=1))
        self.finish(*run("blind", "d", ["true"], None))
        time.sleep(1)
        self.finish(*run("requeued", "a", ["sleep", "1"]))
        self.finish(*idle)
        usage = self.usage("--by", "team", "--since", "30d", "--price", "3600")
        rows = {row["team"]: row for row in usage["rows"]}
        seconds = {name: self.result(name)["duration_s"] for name in ("requeued", "idle", "failed")}
        self.assertEqual(list(rows), ["b", "a", "c", "d"])
        self.assertTrue(4 <= rows["a"]["cost"] <= 2 * (seconds["requeued"] - 2), (rows["a"], seconds))
        self.assertAlmostEqual(3600 * rows["b"]["gpu_hours"], 4 * seconds["idle"], delta=0.05)
        self.assertAlmostEqual(3600 * rows["b"]["idle_gpu_hours"], seconds["idle"], delta=0.05)
        self.assertAlmostEqual(3600 * rows["c"]["failed_gpu_hours"], 2 * seconds["failed"], delta=0.05)
        joules = sum(gpu["energy_j"] for gpu in self.result("idle")["gpus"])
        self.assertAlmostEqual(rows["b"]["energy_kwh"] * 3.6e6 / joules, 1, places=4)
        self.assertEqual((rows["d"]["gpu_hours"], rows["d"]["not_measured"]["gpu_hours"]), (None, 1))
        self.assertEqual([(one["run"], one["kind"]) for one in usage["costliest_findings"]], [("idle", "idle_gpu")])

        middle = time.gmtime(self.result("idle")["started_unix_ms"] / 1e3 + 4)
        halves = [self.usage(flag, time.strftime("%FT%TZ", middle))["total"] for flag in ("--until", "--since")]
        self.assertAlmostEqual(sum(half["gpu_hours"] for half in halves) / usage["total"]["gpu_hours"], 1, places=4)
        self.assertGreater(min(half["gpu_hours"] for half in halves), usage["total"]["gpu_hours"] / 4)
        ended_at = self.result("idle")["ended_at"]
        tail_s = self.result("idle")["started_unix_ms"] / 1e3 + seconds["idle"]
        tail_s -= calendar.timegm(time.strptime(ended_at, "%Y-%m-%dT%H:%M:%SZ"))
        tail = self.usage("--since", ended_at, "--label", "team=b")["total"].get("gpu_hours", 0)
        self.assertAlmostEqual(3600 * tail, 4 * tail_s, delta=0.02)
        table = list(csv.DictReader(io.StringIO(self.trainmeter("usage", "--by", "gpu", "--csv").stdout.decode())))
        self.assertEqual([(row["gpu"], row["runs"]) for row in table], [("NVIDIA H100 80GB HBM3", "3"), ("", "1")])
        self.assertRegex(self.trainmeter("usage", "--by", "team").stdout.decode(), r"\nd +1 +unknown")
        self.assertIn(b"the nearest is `team`", self.trainmeter("usage", "--by", "taem", code=1).stderr)
        self.assertNotIn("usage", json.loads(self.trainmeter("list", "--json").stdout)[0])

    def test_the_first_releases_store_is_counted(self):
        shutil.copytree(ROOT / "tests/fixtures/store-v1/store", self.store)
        result = self.result("two-nodes")
        (row,) = self.usage("--where", "id=two-nodes")["rows"]
        self.assertAlmostEqual(3600 * row["gpu_hours"] / len(result["gpus"]), result["duration_s"], delta=1.5)


class Nodes(Case):
    def test_the_worst_comes_first_with_evidence_and_a_jobs_own_crash_blames_nobody(self):
        def run(node, job, settings="", name="bench", code=0):
            env = {**gpus(f"healthy=1 node={node} {settings}"), "TRAINMETER_NODE": f"node-{node}"}
            self.trainmeter("run", "--name", name, "--interval", "100ms", "--", *job, env=env, code=code)

        for node, step_s in [(1, 0.01), (2, 0.01), (3, 0.0125), (4, 0.01)]:
            (self.folder / "bench.py").write_text(stepping(40, step_s)[2])
            run(node, ["python3", "bench.py"])
        run(1, stepping(10, 0.05), name="other work")
        run(2, ["python3", "-c", "raise ValueError('a label is out of range')"], code=1)
        dies = ["sh", "-c", "sleep 1; touch broken; sleep 1; exit 1"]
        run(4, dies, f"fault=lost on=1 after={self.folder}/broken", code=1)
        rows = json.loads(self.trainmeter("nodes", "--since", "30d", "--json").stdout)["rows"]
        keys = ("node", "runs", "runs_with_findings", "failures", "speed")
        self.assertEqual(
            [tuple(row[key] for key in keys) for row in rows],
            [("node-4", 2, 1, 1, 1), ("node-3", 1, 0, 0, 0.8), ("node-1", 2, 0, 0, 1), ("node-2", 2, 0, 0, 1)],
        )
        ticket = self.trainmeter("nodes", "node-4").stdout.decode()
        self.assertRegex(ticket, r"gpu_lost +GPU-00000001-0004\S+ +165041 +GPU 1 on node-4 fell off the bus")
        self.assertRegex(ticket, r"\n0 +NVIDIA H100 80GB HBM3 +GPU-00000000-0004\S+ +165040")
        self.assertIn(b",gpu_lost,GPU-00000001", self.trainmeter("nodes", "node-4", "--csv").stdout)
        self.assertIn(b"`trainmeter nodes` names", self.trainmeter("nodes", "node-9", code=1).stderr)


class Namespaces(Guarded):
    def test_a_token_counts_only_its_own_runs(self):
        self.serve()
        for team in ("red", "blue"):
            self.env |= {**gpus("healthy=1"), "TRAINMETER_NODE": f"{team}-node"}
            self.run_as(team, "--run-id", team, job=["sleep", "0.3"])
        for who, expected in [("red", ["red"]), ("admin", ["blue", "red"])]:
            flags = ["--server", f"http://{self.http}", "--token-file", who, "--json"]
            usage = json.loads(self.trainmeter("usage", "--by", "namespace", *flags).stdout)
            self.assertEqual(sorted(row["namespace"] for row in usage["rows"] if row["gpu_hours"]), expected)
            self.assertEqual(json.loads(self.get("/api/v1/usage?by=namespace", who)[1]), usage)
            nodes = self.get("/api/v1/nodes?format=csv", who)[1].decode().splitlines()[1:]
            self.assertEqual([line.split(",")[0] for line in nodes], [f"{team}-node" for team in expected])
        asked = [("red-node", "red"), ("blue-node", "red"), ("red-node", None)]
        self.assertEqual([self.get(f"/api/v1/nodes/{node}", who)[0] for node, who in asked], [200, 404, 401])
        self.assertEqual(self.get("/api/v1/usage?price=dear", "red")[0], 400)
