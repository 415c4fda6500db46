"""Jobs that get the label, on the chart's collector and MinIO."""

import json
import ssl
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from boot import run
from harness import rate, slow
from kube import (
    LABEL,
    LEASE_S,
    VALUES,
    OnCluster,
    call,
    eventually,
    helm,
    job,
    kubectl,
    manifest,
    members,
    pod,
    template,
    variables,
    wait_for_webhook,
)
from operators import mpi_pods
from standin import uuid

ENDLESS = "steps 30; exec sleep 1000"


class Jobs(OnCluster):
    def test_an_indexed_job_under_restricted_and_a_quota_is_one_run(self):
        amounts = {"cpu": "200m", "memory": "256Mi"}
        quota = {"hard": {f"{side}.{name}": "4Gi" for side in ("requests", "limits") for name in amounts}}
        self.create(manifest("ResourceQuota", "quota", spec=quota))
        eventually(lambda: self.get("quota/quota")["status"].get("used"), "the quota")
        pod_template = template(
            "echo $(WORD) from $JOB_COMPLETION_INDEX; steps 40",
            {"trainmeter.dev/labels": "team=nlp"},
            env=variables(WORD="hello", HF_TOKEN="s3cret-s3cret"),
            resources={"limits": amounts},
        )
        self.create(job("bert", pod_template, completionMode="Indexed", completions=2, parallelism=2))
        self.wait_for_job("bert")

        result = self.wait_for_run("succeeded")
        self.assertEqual(
            (result["name"], result["labels"], members(result)), ("bert", {"team": "nlp"}, ["worker-0", "worker-1"])
        )
        self.assertEqual([result["completeness"][key] for key in ("complete", "agents_expected")], [True, 2])
        self.assertEqual(result["steps"]["observed"], 40)
        self.assert_near(rate(result, "samples/s")["steady"], 320, 0.01)
        self.assertEqual(
            {(attempt["node"], attempt["image"]) for attempt in result["attempts"]}, {("node", "localhost/job:1")}
        )
        self.assertEqual(self.file(result, "output/worker-1.log"), "hello from 1\ndid 40 steps\n")
        self.assertIn('"256Mi"', self.file(result, "config/pods.json"))
        kept = self.file(result, "config/job.json")
        self.assertEqual((json.loads(kept)["kind"], "s3cret" in kept), ("Job", False))
        for ended in self.wait_for_pods("Succeeded", 2):
            self.assertEqual(ended["status"]["qosClass"], "Guaranteed")
            self.assertEqual([status["restartCount"] for status in ended["status"]["initContainerStatuses"]], [0, 0])
            self.assertIn("320", ended["status"]["containerStatuses"][0]["state"]["terminated"]["message"])

    def test_a_launcher_is_joined_with_workers_that_never_exit(self):
        launcher = template("sleep 5; steps 60", env=variables(NVML_STANDIN="gpus=0"))
        own_gpu = {
            "name": "CUDA_VISIBLE_DEVICES",
            "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}},
        }
        worker = template("exec sleep 1000", env=[own_gpu], resources={"limits": {"nvidia.com/gpu": 1}})
        specs = {"Launcher": {"template": launcher}, "Worker": {"replicas": 2, "template": worker}}
        (owner,) = self.create(manifest("MPIJob", "ring", "kubeflow.org/v2beta1", spec={"mpiReplicaSpecs": specs}))
        first, *workers = mpi_pods(owner, launcher, worker, 2)
        self.create(*workers)
        self.wait_for_pods("Running", 2)
        self.create(first)

        # The other replica may store the workers' last samples a moment after the launcher's exit.
        (result,) = self.wait_for_runs(
            lambda run: run["status"] == "succeeded" and run["efficiency"]["joules_per_sample"]
        )
        self.assertEqual(members(result), ["launcher-0", "worker-0", "worker-1"])
        self.assertEqual({gpu["uuid"]: gpu["power_w_mean"] for gpu in result["gpus"]}, {uuid(0): 300, uuid(1): 400})
        self.assert_near(result["efficiency"]["joules_per_sample"], 700 / 320, 0.03)
        self.assertEqual(result["completeness"]["agents_expected"], 3)
        self.assertEqual(json.loads(self.file(result, "config/job.json"))["kind"], "MPIJob")
        self.wait_for_pods("Running", 2)

    def test_a_pod_that_never_reports_is_missed(self):
        # The second pod's own init container never ends.
        pod_template = template("steps 10")
        stuck = template('[ "$JOB_COMPLETION_INDEX" = 0 ] || exec sleep 1000', name="stuck")["spec"]["containers"]
        pod_template["spec"]["initContainers"] = stuck
        self.create(job("half", pod_template, completionMode="Indexed", completions=2, parallelism=2))
        result = self.wait_for_run("lost")
        counts = [result["completeness"][key] for key in ("complete", "agents_seen", "agents_expected")]
        self.assertEqual((result["end_reason"], counts), ("agents_missing", [False, 1, 2]))

    def test_a_restart_is_an_attempt_and_the_same_name_again_is_a_new_run(self):
        pod_template = template(
            "steps 10; [ -e /state/failed ] || { touch /state/failed; exit 3; }",
            volumeMounts=[{"name": "state", "mountPath": "/state"}],
        )
        pod_template["spec"] |= {"restartPolicy": "OnFailure", "volumes": [{"name": "state", "emptyDir": {}}]}
        self.create(job("again", pod_template, backoffLimit=3))
        self.assertEqual([attempt["exit_code"] for attempt in self.wait_for_run("succeeded")["attempts"]], [3, 0])
        self.kubectl("delete job again")
        self.create(job("again", template("steps 5")))
        self.wait_for_runs(lambda run: run["status"] == "succeeded", 2)

    def test_a_job_suspended_past_the_lease_is_one_run(self):
        script = 'steps 100 $(date +%s)0; [ "$RESUMED" ] || exec sleep 1000'
        told = [{"configMapRef": {"name": "told", "optional": True}}]
        self.create(job("paused", template(script, envFrom=told), backoffLimit=2))
        self.wait_for_steps(10)
        self.kubectl("patch job paused -p", '{"spec": {"suspend": true}}')
        self.assertEqual(self.wait_for_run("preempted")["end_reason"], "suspended")
        self.kubectl("create configmap told --from-literal RESUMED=1")
        time.sleep(LEASE_S + 2)
        self.kubectl("patch job paused -p", '{"spec": {"suspend": false}}')
        result = self.wait_for_run("succeeded")
        self.assertEqual([attempt["end_reason"] for attempt in result["attempts"]], ["suspended", "exited"])
        self.assertGreater(result["goodput"]["restarts_s"], LEASE_S)
        self.assert_near(rate(result, "samples/s")["steady"], 320, 0.01)

    def test_an_evicted_pod_leaves_its_data(self):
        self.create(pod("evicted", ENDLESS))
        self.wait_for_steps(30)
        eviction = json.dumps(manifest("Eviction", "evicted", "policy/v1"))
        kubectl(f"create --raw /api/v1/namespaces/{self.namespace}/pods/evicted/eviction -f -", input=eviction)
        result = self.wait_for_run("preempted")
        self.assertEqual((result["end_reason"], result["completeness"]["complete"]), ("evicted", True))
        self.assertEqual(self.file(result, "output/worker-0.log"), "did 30 steps\n")

    def test_a_job_that_runs_out_of_memory_says_so(self):
        self.create(
            pod(
                "greedy",
                "steps 20; exec tail /dev/zero",
                resources={"limits": {"memory": "200Mi"}, "requests": {"cpu": "10m"}},
            )
        )
        result = self.wait_for_run("failed")
        self.assertEqual(
            (result["end_reason"], result["exit_code"], result["steps"]["observed"]), ("oom_killed", 137, 20)
        )

    def test_a_container_killed_outright_is_reported_by_the_sidecar(self):
        # This is how cgroup v2 deals an OOM kill: to every process at once.
        self.create(pod("killed", ENDLESS))
        self.wait_for_steps(30)
        container = self.get("pod/killed")["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        run("ctr --namespace k8s.io tasks kill --signal KILL", container)
        result = self.wait_for_run("failed")
        self.assertEqual((result["end_reason"], result["exit_code"], result["steps"]["observed"]), ("killed", 137, 30))

    def test_a_second_agent_in_the_container_leaves_the_job_its_events_file(self):
        self.create(pod("two", "steps 5; until [ -e /dev/shm/go ]; do sleep 0.1; done; steps 5 6"))
        self.wait_for_steps(4)
        self.kubectl("exec two -c main -- /trainmeter/trainmeter-agent run --role visitor -- true")
        self.kubectl("exec two -c main -- touch /dev/shm/go")
        self.wait_for_steps(10)

    def test_without_the_sidecar(self):
        self.create(
            pod("alone", "steps 10", annotations={"trainmeter.dev/sidecar": "false", "trainmeter.dev/name": "old"})
        )
        self.assertEqual(
            (self.wait_for_run("succeeded")["name"], len(self.get("pod/alone")["spec"]["initContainers"])), ("old", 1)
        )

    def test_kubebench_gets_its_paths_and_its_files_are_collected(self):
        script = """echo log > $KUBEBENCH_EXP_OUTPUT_PATH/worker0.log
            echo '{"top1": 0.7}' > $KUBEBENCH_EXP_RESULT_PATH/result.json"""
        self.create(job("bench", template(script)))
        result = self.wait_for_run("succeeded")
        self.assertEqual(
            (result["metrics"], self.file(result, "output/worker-0/worker0.log")), ({"top1": 0.7}, "log\n")
        )

    def test_a_pod_that_is_left_alone_runs_and_says_why(self):
        self.create(job("typo", template("true", {"trainmeter.dev/options": "--samples-per-stp 3"})))
        (ended,) = self.wait_for_pods("Succeeded")
        self.assertRegex(ended["metadata"]["annotations"]["trainmeter.dev/status"], "not injected: .*--samples-per-stp")
        (event,) = eventually(lambda: self.get("events --field-selector reason=NotMeasured"), "the Event")
        self.assertEqual((event["involvedObject"]["kind"], "--samples-per-stp" in event["message"]), ("Job", True))

    def test_doctor_in_a_pod_and_a_token_for_another_audience(self):
        stolen = "TRAINMETER_TOKEN_FILE=/var/run/secrets/kubernetes.io/serviceaccount/token"
        script = f"/trainmeter/trainmeter-agent doctor && ! {stolen} /trainmeter/trainmeter-agent doctor"
        self.create(pod("doctor", script, annotations={"trainmeter.dev/sidecar": "false"}))
        self.wait_for_pods("Succeeded")
        told = self.kubectl("logs doctor -c main")
        self.assertRegex(told, r"(?s)ok +power_mw: read from 2 of 2 GPUs.*lets us in.*PROBLEM +collector.*token")


class Outages(OnCluster):
    is_disruptive = True

    def scale(self, component, replicas):
        kubectl(f"-n trainmeter scale deploy/trainmeter-{component} --replicas {replicas}")
        pods = f"-n trainmeter get pods -l app.kubernetes.io/component={component} -o name"
        eventually(lambda: len(kubectl(pods).split()) == replicas, f"{replicas} of the {component}")
        kubectl(f"-n trainmeter rollout status deploy/trainmeter-{component}")

    def test_a_job_runs_with_the_webhook_down_and_the_collector_says_so(self):
        self.addCleanup(wait_for_webhook)
        self.addCleanup(self.scale, "webhook", 1)
        self.scale("webhook", 0)
        self.create(job("bare", template("exec sleep 1000", labels=LABEL)))
        self.assertNotIn("initContainers", self.wait_for_pods("Running")[0]["spec"])
        event, *_ = eventually(lambda: self.get("events --field-selector reason=NotMeasured"), "the Event")
        self.assertEqual((event["involvedObject"]["name"], "webhook" in event["message"]), ("bare", True))
        series = f'trainmeter_unmeasured_pods{{pod_namespace="{self.namespace}"}} 1'
        eventually(lambda: series in self.metrics(), "the metric")

    def metrics(self):
        token = self.kubectl("create token default --audience trainmeter").strip()
        address = kubectl("-n trainmeter get service trainmeter-collector -o jsonpath={.spec.clusterIP}")
        headers = {"Authorization": f"Bearer {token}"}
        request = urllib.request.Request(f"https://{address}:7448/metrics", headers=headers)
        unchecked = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), unchecked).open(request) as response:
            return response.read().decode()

    def waiting_job(self, name):
        """It ends when `release` is called, with ten more steps."""
        pod_template = template("steps 20; until [ -e /dev/shm/go ]; do sleep 0.1; done; steps 10 21")
        self.create(job(name, pod_template))

    def release(self, name):
        self.kubectl(f"exec job/{name} -c main -- touch /dev/shm/go")

    def assert_whole(self, count=1):
        for result in self.wait_for_runs(lambda run: run["status"] == "succeeded", count):
            self.assertEqual((result["steps"]["observed"], result["completeness"]["complete"]), (30, True))

    def test_a_job_that_ends_with_no_collector_leaves_its_headline_and_a_longer_one_loses_nothing(self):
        self.addCleanup(self.scale, "collector", 2)
        self.scale("collector", 0)
        short = template("steps 20", {"trainmeter.dev/options": "--flush-timeout 4s"})
        short["spec"]["terminationGracePeriodSeconds"] = 5
        self.create(job("short", short), pod("long", ENDLESS))
        status = self.wait_for_pods("Succeeded")[0]["status"]
        for container in (status["containerStatuses"][0], status["initContainerStatuses"][-1]):
            self.assertRegex(container["state"]["terminated"]["message"], r"NOT STORED.*/s")
        self.scale("collector", 2)
        self.assertEqual(self.wait_for_steps(30)["name"], "long")

    @slow
    def test_an_outage_longer_than_the_grace_period_just_as_a_job_ends_loses_nothing(self):
        self.addCleanup(self.scale, "collector", 2)
        self.waiting_job("patient")
        self.wait_for_steps(20)
        self.scale("collector", 0)
        self.release("patient")
        time.sleep(35)
        self.scale("collector", 2)
        self.assert_whole()

    @slow
    def test_deleted_collector_pods_just_as_a_job_ends_lose_nothing(self):
        self.waiting_job("unlucky")
        self.wait_for_steps(20)
        kubectl("-n trainmeter delete pods -l app.kubernetes.io/component=collector --wait=false --grace-period=1")
        self.release("unlucky")
        self.assert_whole()
        self.scale("collector", 2)

    def test_a_helm_upgrade_just_as_jobs_end_loses_nothing(self):
        names = ["first", "second", "third"]
        for name in names:
            self.waiting_job(name)
        self.wait_for_runs(lambda run: run["steps"]["observed"] == 20, len(names))
        changed = VALUES | {"collector": VALUES["collector"] | {"env": {"ROLLOUT": "2"}}}
        with ThreadPoolExecutor() as pool:
            upgrade = pool.submit(helm, "upgrade", "trainmeter", changed)
            for name in names:
                time.sleep(1.5)
                self.release(name)
        upgrade.result()
        self.assert_whole(len(names))

    @slow
    def test_a_rollout_in_mid_run_loses_nothing(self):
        self.create(job("steady", template("steps 200; until [ -e /dev/shm/go ]; do sleep 1; done; steps 50 201")))
        self.wait_for_steps(10)
        call("kubectl", "-n", "trainmeter", "rollout", "restart", "deploy/trainmeter-collector")
        self.scale("collector", 2)
        self.assertEqual(self.runs()[0]["status"], "running")
        self.kubectl("exec job/steady -c main -- touch /dev/shm/go")
        result = self.wait_for_run("succeeded")
        self.assertEqual((result["steps"]["observed"], result["completeness"]["complete"]), (250, True))
