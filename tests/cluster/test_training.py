"""What operators start, for real. Each test does its operator's part, as operators.py has it."""

import json

from harness import slow
from kube import LEASE_S, call, eventually, manifest, members
from operators import (
    elastic_pytorch_worker,
    headless_service,
    job_of_set,
    mpi_job_over_ssh,
    owned,
    ray_cluster_pods,
    ray_submitter,
)
from training import FRAMEWORKS, HOME, USER, Training

REPLICA_INDEX = "metadata.labels['training.kubeflow.org/replica-index']"
COMPLETION_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
INSIDE, IMPATIENT = {"inside": "true"}, {"inside": "true", "options": "--hang-after 10s"}


class OpenMpi(Training):
    def launch(self, words, sshd=None, user=0, annotations=None, flags=()):
        mpirun = [f"{FRAMEWORKS}/bin/mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", "2", *flags]
        # Open MPI 5 no longer reads the variables that the operator sets.
        mpirun += ["--hostfile", "/etc/mpi/hostfile", "--prtemca", "prte_keep_fqdn_hostnames", "1"]
        command = [*mpirun, f"{FRAMEWORKS}/bin/python", "-B", *self.script(80, words)]
        specs = {
            "Launcher": {"template": self.template("launcher", command, None, annotations, user)},
            "Worker": {"replicas": 2, "template": self.template("worker", sshd, REPLICA_INDEX, annotations, user)},
        }
        spec = {"mpiReplicaSpecs": specs, **({"sshAuthMountPath": f"{HOME}/.ssh"} if user else {})}
        (owner,) = self.create(manifest("MPIJob", "ring", "kubeflow.org/v2beta1", spec=spec))
        call("ssh-keygen", "-t", "ecdsa", "-N", "", "-f", self.folder / "key")
        launcher, *others = mpi_job_over_ssh(owner, *((self.folder / name).read_text() for name in ("key", "key.pub")))
        self.create(*others)
        for name in ("ring-worker-0", "ring-worker-1"):
            eventually(lambda name=name: "listening" in self.kubectl(f"logs {name}", check=False).stdout, "sshd")
        launcher["spec"]["backoffLimit"] = 6
        self.create(launcher)

    def assert_succeeds(self, source):
        self.wait_for_end("succeeded")
        # The workers' last records may come a moment after the launcher's exit.
        (result,) = self.wait_for_runs(lambda run: run["steps"]["last"] == 80)
        self.assertEqual(members(result), ["launcher-0", "worker-0", "worker-1"])
        self.assertEqual(result["throughput"][0]["source"], source)
        self.assert_measured(result, 80)
        self.assertEqual(json.loads((self.shared / "environment-1").read_text())["OWN"], "a b")
        return result

    def test_ranks_behind_the_operators_sshd_report_their_steps(self):
        self.launch("reports")
        self.assert_succeeds("events")

    @slow
    def test_a_silent_job_of_a_user_who_is_not_root_is_timed_from_inside(self):
        self.launch("", ["sh", "-c", f"cd; /usr/sbin/sshd -De -f {HOME}/.sshd_config"], USER, INSIDE)
        self.assertEqual([rank["member"] for rank in self.assert_succeeds("inside")["ranks"]], ["worker-0", "worker-1"])

    @slow
    def test_the_launchers_own_variables_hold_on_the_workers(self):
        flags = ["-x", "TRAINMETER_EVENTS", "-x", "PYTHONPATH"]
        self.launch("reports", ["env", "/usr/sbin/sshd", "-De"], annotations=INSIDE, flags=flags)
        self.assertEqual(len(self.assert_succeeds("events")["ranks"]), 2)

    @slow
    def test_a_launcher_that_is_retried_in_mid_run(self):
        self.launch("reports dies")
        self.wait_for_job("ring-launcher")
        (result,) = self.wait_for_runs(lambda run: run["status"] == "succeeded" and run["steps"]["last"] == 80)
        self.assertEqual(members(result).count("launcher-0"), 2)
        self.assert_measured(result, 80)

    @slow
    def test_a_rank_that_hangs_behind_sshd_is_named(self):
        self.launch("hangs", ["/usr/sbin/sshd", "-De", "-f", f"{HOME}/.sshd_config"], USER, IMPATIENT)
        self.assert_hang_is_named(["worker-1"])


@slow
class ElasticTorchrun(Training):
    def launch(self, words):
        # Otherwise a restart finds the addresses of the ranks that are gone.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        template = self.template("pytorch", ["torchrun", *self.script(120, words)], REPLICA_INDEX, **env)
        spec = {
            "elasticPolicy": {"rdzvBackend": "c10d", "minReplicas": 2, "maxReplicas": 2, "maxRestarts": 3},
            "pytorchReplicaSpecs": {"Worker": {"replicas": 2, "template": template}},
        }
        (owner,) = self.create(manifest("PyTorchJob", "elastic", "kubeflow.org/v1", spec=spec))
        self.create(*elastic_pytorch_worker(owner, 0), *elastic_pytorch_worker(owner, 1))
        return owner

    def assert_succeeds(self, expected_members):
        self.wait_for_pods("Succeeded", 2)
        (result,) = self.wait_for_runs(lambda run: all(attempt["ended_at"] for attempt in run["attempts"]))
        self.assertEqual((result["status"], members(result)), ("succeeded", expected_members), result["attempts"])
        self.assertEqual(len(list(self.shared.glob("clock-*"))), 2)
        self.assert_measured(result, 120)

    def test_a_rank_is_killed(self):
        self.launch("prints dies")
        self.assert_succeeds(["worker-0", "worker-0", "worker-1"])

    def test_a_pod_is_replaced(self):
        owner = self.launch("prints")
        eventually((self.shared / "halfway").exists, "half of the steps")
        self.kubectl("delete pod elastic-worker-1")
        self.create(elastic_pytorch_worker(owner, 1)[0])
        self.assert_succeeds(["worker-0", "worker-0", "worker-1", "worker-1"])


@slow
class JobSet(Training):
    def launch(self, words, **spec):
        """With the variables that Kubeflow Trainer gives a TrainJob's pods."""
        command = ["sh", "-c", f"exec torchrun --node-rank $JOB_COMPLETION_INDEX {' '.join(self.script(120, words))}"]
        env = {"PET_NNODES": "2", "PET_MASTER_ADDR": "set-node-0-0.set", "PET_MASTER_PORT": "29500"}
        shape = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
        child = {"spec": {**shape, "template": self.template("node", command, COMPLETION_INDEX, **env)}}
        spec |= {"replicatedJobs": [{"name": "node", "template": child}], "failurePolicy": {"maxRestarts": 1}}
        (owner,) = self.create(manifest("JobSet", "set", "jobset.x-k8s.io/v1alpha2", spec=spec))
        self.create(headless_service("set", {"jobset.sigs.k8s.io/jobset-name": "set"}), job_of_set(owner, 0))
        return owner

    def suspend(self, is_suspended):
        """Kueue sets it on the JobSet, whose controller passes it on."""
        for name in ("jobset/set", "job/set-node-0"):
            self.kubectl(f"patch {name} --type merge -p", json.dumps({"spec": {"suspend": is_suspended}}))

    def assert_succeeds(self):
        self.wait_for_job("set-node-0")
        result = self.wait_for_run("succeeded")
        self.assertEqual(members(result), ["node-0", "node-0", "node-1", "node-1"])
        self.assert_measured(result, 120)
        return result

    def test_a_restart(self):
        owner = self.launch("prints raises")
        self.kubectl("wait job/set-node-0 --for condition=Failed --timeout 300s")
        self.kubectl("delete job set-node-0 --cascade=foreground")
        self.create(job_of_set(owner, 1))
        self.assertEqual(self.assert_succeeds()["completeness"]["agents_expected"], 2)

    def test_a_suspension_and_a_resumption(self):
        self.launch("prints", suspend=True)
        self.suspend(False)
        eventually((self.shared / "halfway").exists, "half of the steps")
        self.suspend(True)
        self.assertEqual(self.wait_for_run("preempted")["end_reason"], "suspended")
        self.kubectl(f"wait pods --all --for delete --timeout {10 * LEASE_S}s", check=False)
        self.suspend(False)
        self.assertEqual([one["end_reason"] for one in self.assert_succeeds()["attempts"]][2:], ["exited", "exited"])


@slow
class Ray(Training):
    def launch(self, words, annotations=None):
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "only-for-this-test", "RAY_USAGE_STATS_ENABLED": "0"}
        small = {"num-cpus": "1", "num-gpus": "0", "object-store-memory": "100000000"}
        head, worker = (
            {"rayStartParams": small, "template": self.template("ray", None, gpu, annotations, **env)} for gpu in (0, 1)
        )
        cluster = {"headGroupSpec": head, "workerGroupSpecs": [{"groupName": "gpus", "replicas": 1, **worker}]}
        spec = {
            "entrypoint": " ".join(["python", *self.script(200, f"ray {words}")]),
            "rayClusterSpec": cluster,
            "submitterPodTemplate": self.template("ray-job-submitter", **env),
        }
        (owner,) = self.create(manifest("RayJob", "ray", "ray.io/v1", spec=spec))
        (cluster,) = self.create(owned(manifest("RayCluster", "ray-abcde", "ray.io/v1", spec=cluster), owner))
        service, *nodes = ray_cluster_pods(cluster)
        self.create(service)
        for node in nodes:
            self.create(node)
            logs = f"logs {node['metadata']['name']}"
            eventually(lambda logs=logs: "runtime started" in self.kubectl(logs, check=False).stdout, "Ray")
        self.create(ray_submitter(owner, cluster))

    def assert_succeeds(self):
        result = self.wait_for_end("succeeded")
        self.assertEqual(members(result), ["gpus-0", "head-0", "submitter-0"])
        self.assert_measured(result, 200)
        return result

    def test_the_rate_of_a_job_that_prints(self):
        self.launch("prints")
        self.assert_succeeds()

    def test_a_silent_job_is_timed_from_inside(self):
        self.launch("", INSIDE)
        self.assertEqual(sorted(rank["member"] for rank in self.assert_succeeds()["ranks"]), ["gpus-0", "head-0"])

    def test_a_job_that_fails_though_its_submitter_does_not(self):
        self.launch("prints raises")
        self.wait_for_job("ray")
        self.wait_for_end("failed")

    def test_a_rank_that_hangs_is_named(self):
        self.launch("hangs", IMPATIENT)
        self.assert_hang_is_named(["gpus-0", "head-0"])
