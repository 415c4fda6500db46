"""Real PyTorch in three pods that print nothing, with a fault in one of them."""

import random
import secrets

from harness import slow
from kube import DISK, OnCluster, job, template, variables
from training import BORROWED


class Ranks(OnCluster):
    level = "privileged"
    # It times ranks, which other pods would disturb.
    is_disruptive = True

    def named(self, kind, words, annotations):
        rank, meeting = random.Random(kind).randrange(3), DISK / f"meeting-{secrets.token_hex(4)}"
        meeting.mkdir()
        meeting.chmod(0o777)
        paths = [str(path) for path in (*BORROWED, meeting)]
        script = f"RANK=$JOB_COMPLETION_INDEX exec {paths[0]}/bin/python -B {paths[1]}/silent.py --rank {rank} {words}"
        pod_template = template(
            script,
            {f"trainmeter.dev/{name}": value for name, value in annotations.items()},
            workingDir=str(meeting),
            env=variables(WORLD_SIZE="3", GLOO_SOCKET_IFNAME="eth0", USER="job", NVML_STANDIN="gpus=0"),
            volumeMounts=[{"name": f"v{index}", "mountPath": path} for index, path in enumerate(paths)],
        )
        volumes = [{"name": f"v{index}", "hostPath": {"path": path}} for index, path in enumerate(paths)]
        pod_template["spec"]["volumes"] = volumes
        shape = {"completionMode": "Indexed", "completions": 3, "parallelism": 3}
        self.create(job(kind.replace("_", "-"), pod_template, **shape))
        (result,) = self.wait_for_runs(lambda run: run["status"] != "running" and run["completeness"]["complete"])
        found = [
            (one["kind"], one["evidence"].get("rank"), one["evidence"].get("member")) for one in result["findings"]
        ]
        self.assertIn((kind, rank, f"worker-{rank}"), found, result["findings"])
        return result

    @slow
    def test_a_slow_rank_by_the_annotation(self):
        result = self.named("slow_rank", "slow", {"inside": "true"})
        self.assertEqual((result["throughput"][0]["unit"], len(result["ranks"])), ("tokens/s", 3))

    @slow
    def test_the_first_crash_is_in_the_termination_message(self):
        self.named("crash", "oom", {})
        ends = [pod["status"]["containerStatuses"][0]["state"].get("terminated", {}) for pod in self.get("pods")]
        self.assertIn("ran out of GPU memory", " ".join(end.get("message", "") for end in ends))

    def test_a_hang_is_read_with_no_capability_and_ended(self):
        result = self.named("hang", "hang", {"options": "--hang-after 20s --on-hang terminate"})
        self.assertIn("is in read_next_shard", str(result["findings"]))
