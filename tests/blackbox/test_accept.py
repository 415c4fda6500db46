"""`accept`, on stand-in nodes and under a real Slurm."""

import json
import os
import re
import sys

from harness import ROOT, TOOLS, TRAINMETER, Case, succeeds, tier
from standin import gpus
from test_sweep import PACED

APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
slurm = tier(
    "slurm",
    (TOOLS / "slurm/usr/bin/srun").exists() and os.geteuid() == 0 and succeeds(*APART, "ip", "link"),
    "Slurm, iproute2 and root",
)


def verdicts(cluster, verdict):
    return {node["node"]: " ".join(node["reasons"]) for node in cluster["nodes"] if node["verdict"] == verdict}


class Nodes(Case):
    def on_nodes(self, settings, *flags, batch=lambda _: 100):
        def start(number, node, own):
            env = gpus(f"{own} node={number} healthy=1") | {"TRAINMETER_NODE": node}
            job = [*PACED, str(batch(node)), "0.02", "100"]
            return self.start(TRAINMETER, "run", "--name=burn", "--interval=200ms", *flags, "--", *job, env=env)

        for run in [start(number, *each) for number, each in enumerate(settings.items())]:
            self.finish(run, {0, 1})

    def accept(self, *flags, code):
        return json.loads(self.trainmeter("accept", "burn", "--json", *flags, code=code).stdout)

    def test_a_node_that_differs_from_its_peers_fails_and_the_jobs_own_fault_does_not(self):
        settings = {"a": "", "b": "", "c": "", "driver": "driver=550.1", "model": "other=1", "none": "gpus=0"}
        self.on_nodes(settings | {"xid": "fault=xid", "crash": ""}, batch=lambda node: 999 if node == "crash" else 100)
        cluster = self.accept("--expect", "a,absent", code=4)
        failed = verdicts(cluster, "fail")
        self.assertEqual((cluster["exclude"], list(verdicts(cluster, "pass"))), ("driver,model,none,xid", list("abc")))
        for node, words in {"driver": "550.1 where", "model": "L4", "none": "0 GPUs", "xid": "Xid"}.items():
            self.assertIn(words, failed[node])
        unchecked = verdicts(cluster, "unchecked")
        self.assertEqual((list(unchecked), unchecked["absent"]), (["absent", "crash"], "it has no run"))

    def test_only_like_work_is_compared_and_one_node_needs_a_minimum(self):
        for size in (10, 100):
            self.on_nodes(dict.fromkeys("abc", ""), f"--label=size={size}", batch=lambda _, size=size: size)
        self.assertEqual(len(self.accept(code=0)["workloads"]), 2)
        one = ["--node", "a", "--label", "size=100"]
        self.assertIn("give --min", verdicts(self.accept(*one, code=3), "unchecked")["a"])
        self.accept(*one, "--min", "4900", code=0)
        self.assertIn("below the minimum", verdicts(self.accept(*one, "--min", "5100", code=4), "fail")["a"])
        self.assertEqual(len(list(self.folder.glob("acceptance-*.html"))), 4)

    def test_a_label_renames_a_node_and_hides_none_of_its_faults(self):
        for node, settings in {"a": "", "b": "", "c": "fault=xid", "d": "gpus=1"}.items():
            self.on_nodes({"host": settings}, f"--label=node={node}")
        cluster = self.accept("--expect", "a,n[08-09]", code=4)
        self.assertEqual((cluster["exclude"], list(verdicts(cluster, "unchecked"))), ("c,d", ["n08", "n09"]))
        self.assertEqual([len(node["gpus"]) for node in cluster["nodes"] if node["verdict"] == "pass"], [2, 2])

    def test_a_pair_below_the_minimum_fails_the_cluster_though_no_node_is_to_blame(self):
        for pair, speed in {"ab": 200, "bc": 480, "cd": 480, "da": 480}.items():
            lines = [f"#  Rank  0 Group  0 Pid  7 on  {node} device  0 [0x1b] NVIDIA H100" for node in pair]
            lines += ["1024 256 float sum -1" + f" 9.0 1.0 {speed} 0" * 2, ""]
            (self.folder / "log").write_text("\n".join(lines))
            self.trainmeter("parse", "log", "--name=burn", "--store", self.store)
        self.assertEqual([run["logged_nodes"] for run in self.listed("--node=a")], [["a", "b"], ["a", "d"]])
        self.assertIn("check the path between them", self.accept(code=3)["doubts"][0])
        cluster = self.accept("--min=350", code=4)
        self.assertEqual((len(cluster["faults"]), list(verdicts(cluster, "pass"))), (1, list("abcd")))

    def test_saved_logs_of_nccl_tests_name_their_nodes_by_a_label(self):
        header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
        for node, speed in {"a": 480, "b": 481, "<c>": 299, "d": 479, "": 480}.items():
            (self.folder / "log").write_text(header + "1024 256 float sum -1" + f" 9.0 1.0 {speed} 0" * 2 + "\n")
            self.trainmeter(
                "parse", "log", "--name=burn", "--store", self.store, *[f"--label=node={node}"][: len(node)]
            )
        cluster = self.accept("-o", "signed.html", code=4)
        self.assertEqual(list(verdicts(cluster, "fail")), ["<c>"])
        self.assertIn("its nodes are not known", cluster["left_out"][0])
        document = (self.folder / "signed.html").read_text()
        self.assertTrue("&lt;c&gt;" in document and "<c>" not in document and "no GPU was observed" in document)


@slurm
class Slurm(Case):
    def in_allocation(self, nodes, *command, prolog="", **options):
        own = 'echo "export NVML_STANDIN=$own node=${SLURMD_NODENAME#n} healthy=1 gpus=4"'
        (self.folder / "prolog").write_text(f"#!/bin/sh\ncase $SLURMD_NODENAME in\n{prolog}\nesac\n{own}\n")
        (self.folder / "prolog").chmod(0o755)
        boot = [*APART, sys.executable, ROOT / "tests/blackbox/with_slurm.py", TOOLS / "slurm", str(nodes)]
        return self.call(*boot, "salloc", f"--nodes={nodes}", "--exclusive", *command, env=gpus("gpus=0"), **options)

    def test_of_sixteen_nodes_the_slow_the_hot_and_the_short_one_fail(self):
        prolog = "n03) echo export STEP_S=0.025;; n07) own=slow=2;; n12) own=gpus=3;;"
        job = ["sh", "-c", 'exec "$@" 100 ${STEP_S:-0.02} 100000', "sh", *PACED]
        sweep = [TRAINMETER, "sweep", "--name=burn", "--each=node", "--max-steps=300", "-o", "signed.html", "--", *job]
        said = self.in_allocation(16, *sweep, prolog=prolog, code=4).stdout.decode()
        self.assertIn("13 passed, 3 failed and 0 could not be checked\n--exclude=n03,n07,n12\n", said)
        failed = verdicts(json.loads(self.trainmeter("accept", "name=burn", "--json", code=4).stdout), "fail")
        for node, words in {"n03": "20.0% below", "n07": "88 °C", "n12": "3 GPUs where its peers have 4"}.items():
            self.assertIn(words, failed[node])
        document = (self.folder / "signed.html").read_text()
        self.assertEqual(len(set(re.findall(r">(165\d+)<", document))), 63)
        runs = self.listed()
        self.assertLess(sorted(run["started_at"] for run in runs)[8], max(run["ended_at"] for run in runs))
        self.assertEqual([run["provenance"]["slurm_job"] for run in self.listed("--node", "n07")], ["1"])

    def test_pairs_single_out_the_node_that_slows_both_of_its_own(self):
        job = ["sh", "-c", 'case {nodes} in *n02*) s=0.03;; *) s=0.02;; esac; exec "$@" 100 $s 50', "sh", *PACED]
        said = self.in_allocation(5, TRAINMETER, "sweep", "--each=pair", "--json", "--", *job, code=4)
        cluster = json.loads(said.stdout)["acceptance"]
        self.assertEqual((cluster["exclude"], len(verdicts(cluster, "pass"))), ("n02", 4))
        self.assertEqual([(len(run["attempts"]), len(run["gpus"])) for run in self.listed()], 5 * [(2, 8)])

    def test_a_trial_that_times_out_keeps_its_records(self):
        job = ["srun", "--ntasks=2", TRAINMETER, "run", "--", *PACED, "10", "0.02", "100000"]
        self.in_allocation(2, TRAINMETER, "sweep", "--timeout=6s", "--", *job, code=1)
        run = self.only_run()
        self.assertEqual(
            (run["status"], run["end_reason"], run["completeness"]["complete"]), ("failed", "timed_out", True)
        )

    def test_a_sweep_around_srun_ends_its_trials_early(self):
        bare = ["srun", "--nodes={n}", "--ntasks={n}", "sh", "-c"]
        bare += ['i=0; while sleep 0.02; do i=$((i+1)); [ $SLURM_PROCID != 0 ] || echo "step $i | loss 1.0"; done']
        wrapped = ["srun", "--nodes={n}", "--ntasks={n}", TRAINMETER, "run", "--", *PACED, "{n}0", "0.02", "100000"]
        for job in (bare, wrapped):
            sweep = [TRAINMETER, "sweep", "-p", "n=1,2", "--max-steps=40", "--json", "--", *job]
            rows = json.loads(self.in_allocation(2, *sweep).stdout)["rows"]
            self.assertEqual([(row["failures"], row["mean"] > 0) for row in rows], 2 * [(0, True)])
        self.assertEqual([(row["gpus"], round(row["speedup"], 2)) for row in rows], [(4, 1), (8, 2)])
        self.assertEqual(
            [(run["end_reason"], run["completeness"]["complete"]) for run in self.listed()], 4 * [("stopped", True)]
        )
