"""A run's outcome is its job's. No operator is here, so each test makes the pods and sets the status as one would."""

import json

from kube import LABEL, OnCluster, eventually, install, job, kubectl, manifest, members, pod, template, variables
from operators import mpi_pods, owned, tf_worker

IDLE = "exec sleep 1000"
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}


class Owners(OnCluster):
    def test_a_launcher_that_fails_until_its_workers_are_up(self):
        worker = template(IDLE)
        specs = {"Launcher": {"template": template("true")}, "Worker": {"replicas": 2, "template": worker}}
        (owner,) = self.create(manifest("MPIJob", "retry", "kubeflow.org/v2beta1", spec={"mpiReplicaSpecs": specs}))
        launcher = template(
            "echo >> /dev/shm/tries; [ $(wc -l < /dev/shm/tries) -gt 1 ] || exit 255; "
            "until [ -e /dev/shm/go ]; do sleep 0.1; done; steps 20"
        )
        launcher["spec"]["restartPolicy"] = "OnFailure"
        first, *workers = mpi_pods(owner, launcher, worker, 2)
        first["spec"]["backoffLimit"] = 6
        self.create(first)
        self.wait_for_runs(lambda run: len(run["attempts"]) == 2)
        self.create(*workers)
        self.wait_for_runs(lambda run: len(run["attempts"]) == 4)
        self.kubectl("exec job/retry-launcher -c main -- touch /dev/shm/go")
        result = self.wait_for_run("succeeded")
        self.assertEqual(members(result), ["launcher-0", "launcher-0", "worker-0", "worker-1"])

    def test_a_tfjob_ends_with_its_first_worker(self):
        specs = {"Worker": {"replicas": 2, "template": template("true")}}
        (owner,) = self.create(manifest("TFJob", "tf", "kubeflow.org/v1", spec={"tfReplicaSpecs": specs}))
        self.create(tf_worker(owner, 1, IDLE))
        self.wait_for_run("running")
        self.create(tf_worker(owner, 0, "steps 10"))
        self.wait_for_run("succeeded")
        self.kubectl("delete pod tf-worker-1")
        (result,) = self.wait_for_runs(lambda run: 143 in [attempt["exit_code"] for attempt in run["attempts"]])
        self.assertEqual((result["status"], result["exit_code"]), ("succeeded", 0))

    def test_a_jobs_success_policy_under_its_real_controller(self):
        script = f'[ "$JOB_COMPLETION_INDEX" = 1 ] || {IDLE}; steps 40'
        policy = {"rules": [{"succeededCount": 1}]}
        self.create(
            job("any", template(script), completionMode="Indexed", completions=2, parallelism=2, successPolicy=policy)
        )
        self.wait_for_job("any")
        (result,) = self.wait_for_runs(lambda run: 143 in [attempt["exit_code"] for attempt in run["attempts"]])
        self.assertEqual((result["status"], result["steps"]["observed"]), ("succeeded", 40))

    def test_the_owners_size_corrects_what_its_pods_were_told(self):
        # As when a queue admits only some pods of a job that was injected as a file.
        told = template("steps 10", env=variables(TRAINMETER_AGENTS="4"))
        self.create(job("partial", told, completionMode="Indexed", completions=2, parallelism=2))
        completeness = self.wait_for_run("succeeded")["completeness"]
        self.assertEqual([completeness[key] for key in ("complete", "agents_expected")], [True, 2])

    def test_a_rayjob_is_one_run_and_fails_when_its_owner_says_so(self):
        submitter, head = template("steps 10"), template(IDLE)
        spec = {"submitterPodTemplate": submitter, "rayClusterSpec": {"headGroupSpec": {"template": head}}}
        (ray_job,) = self.create(manifest("RayJob", "ray", "ray.io/v1", spec=spec))
        (cluster,) = self.create(owned(manifest("RayCluster", "ray-abcde", "ray.io/v1"), ray_job))
        self.create(owned(pod("head", IDLE), cluster, **{"ray.io/node-type": "head", "ray.io/cluster": "ray-abcde"}))
        self.wait_for_run("running")
        # Older KubeRay gives the submitter's pod no label of its own.
        self.create(owned(job("ray", submitter), ray_job))
        self.assertEqual(members(self.wait_for_run("succeeded")), ["head-0", "submitter-0"])
        status = {"jobDeploymentStatus": "Complete", "jobStatus": "FAILED"}
        self.kubectl("patch rayjob ray --type merge -p", json.dumps({"status": status}))
        result = self.wait_for_run("failed")
        self.assertEqual((result["steps"]["observed"], result["exit_code"]), (10, None))
        self.trainmeter("rebuild", result["id"], env=install())
        self.assertEqual(self.runs()[0]["status"], "failed")

    def test_pods_of_an_unknown_owner_that_meet_are_one_run(self):
        (owner,) = self.create(manifest("ConfigMap", "own-operator"))
        meets = [variables(MASTER_ADDR="rank-0", RANK=str(rank), TRAINMETER_AGENTS="2") for rank in range(2)]
        ranks = [pod(f"rank-{rank}", "steps 10", env=env) for rank, env in enumerate(meets)]
        self.create(*(owned(made, owner) for made in [*ranks, pod("other-step", "steps 10")]))
        runs = self.wait_for_runs(lambda run: run["status"] == "succeeded", 2)
        self.assertEqual(
            {run["name"]: members(run) for run in runs},
            {"own-operator": ["worker-0", "worker-1"], "other-step": ["worker-0"]},
        )

    def test_a_namespaces_label_is_for_pods_with_gpus_and_their_launchers(self):
        kubectl(f"label namespace {self.namespace} trainmeter.dev/inject=true")
        launcher, worker = template("true", labels={}), template("true", labels={}, **GPU)
        specs = {"Launcher": {"template": launcher}, "Worker": {"template": worker}}
        (owner,) = self.create(manifest("MPIJob", "ring", "kubeflow.org/v2beta1", spec={"mpiReplicaSpecs": specs}))
        self.create(*mpi_pods(owner, launcher, worker, 1))
        (result,) = self.wait_for_runs(lambda run: len(run["attempts"]) == 2)
        self.assertEqual(members(result), ["launcher-0", "worker-0"])

        def is_injected(labels, **container):
            trial = json.dumps(pod("trial", "true", labels=labels, **container))
            return "trainmeter-install" in self.kubectl("create --dry-run=server -o json -f -", input=trial)

        mig, refusal = {"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, dict.fromkeys(LABEL, "false")
        eventually(lambda: is_injected({}, **mig), "a pod with a MIG instance to be injected")
        self.assertEqual([is_injected({}), is_injected(refusal, **GPU), is_injected(LABEL)], [False, False, True])
