"""`submit` and `evaluate`, by a user who may only edit one namespace."""

import json
import os
import signal
from pathlib import Path

import minio
from boot import load_image
from harness import TRAINMETER
from kube import IMAGE, OnCluster, eventually, install, job, manifest, pod, shell_image, template, variables
from operators import mpi_pods

ENDLESS = "steps 10; exec sleep 1000"


class Submit(OnCluster):
    level = "privileged"

    def setUp(self):
        super().setUp()
        self.kubectl("create rolebinding alice --clusterrole edit --user alice")
        config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] |= {"as": "alice", "as-groups": ["system:authenticated"]}
        config["contexts"][0]["context"]["namespace"] = self.namespace
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        self.env["KUBECONFIG"] = str(self.folder / "kubeconfig")

    def write(self, *documents):
        (self.folder / "file.yaml").write_text("\n---\n".join(json.dumps(one, indent=1) for one in documents))
        return ["submit", "-f", "file.yaml"]

    def left(self):
        return sorted(
            self.kubectl("get jobs,pods,services,configmaps,mpijobs -o name")
            .replace("configmap/kube-root-ca.crt", "")
            .split()
        )

    def failure(self, *documents, flags=()):
        said = self.trainmeter(*self.write(*documents), *flags, code=1).stderr.decode()
        eventually(lambda: not self.left(), "the cleaning")
        return said

    def test_a_matrix_with_repeats_is_interrupted_and_resumed(self):
        script = "export SAMPLES=$((${{ batch }} * (${{ gpus }} + 1))); steps 15"
        cell = job(
            "any",
            template(
                script,
                labels={},
                resources={"limits": {"nvidia.com/gpu": "${{ gpus }}"}},
                env=variables(NVML_STANDIN="gpus=${{ gpus }}"),
            ),
        )
        post = """python3 -c 'import json, sys; print(json.dumps({"last": json.load(sys.stdin)["steps"]["last"]}))'"""
        matrix = {"gpus": [1, 2], "batch": [10, 30]}
        submit = self.write(
            {
                "kind": "Benchmark",
                "name": "grid",
                "matrix": matrix,
                "repeats": 2,
                "concurrency": 2,
                "post": post,
                "template": cell,
            }
        )
        first, most = self.start(TRAINMETER, *submit), 0
        while sum("last" in run["metrics"] for run in self.runs()) < 2:
            self.assertIsNone(first.poll(), first.poll() and first.stderr.read())
            most = max(most, len(self.get("jobs")))
        first.kill()

        done = self.trainmeter(*submit, "--resume", "--json")
        self.assertRegex(done.stderr.decode(), r"[2-6] jobs to run, [2-6] done before")
        rows = json.loads(done.stdout)["rows"]
        self.assertEqual(
            [(row["succeeded"], round(row["mean"]), round(row["scaling_efficiency"], 2)) for row in rows],
            [(2, 200, 1), (2, 600, 1), (2, 300, 0.75), (2, 900, 0.75)],
        )
        self.assertEqual((most, [run["metrics"] for run in self.runs()], self.left()), (2, [{"last": 15}] * 8, []))
        self.assertRegex(
            self.trainmeter(*submit, "--resume").stdout.decode(),
            r"\n2 +30 +2 +2 +900.0 samples/s +0.0% +best +1.50 +75.0%",
        )

    def test_resuming_leaves_others_jobs_at_ctrl_c_and_does_a_failed_post_again(self):
        submit = self.write({"name": "long", "template": job("any", template(ENDLESS))})
        self.trainmeter(*submit, "--detach")
        self.wait_for_steps(10)
        process = self.start(TRAINMETER, *submit, "--resume")
        while b"running" not in (line := process.stderr.readline()):
            self.assertTrue(line)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)
        self.assertEqual(len(self.get("jobs")), 1)

        submit = self.write({"name": "short", "post": "cat score", "template": job("any", template("steps 5"))})
        self.trainmeter(*submit, code=1)
        (self.folder / "score").write_text('{"score": 1}')
        done = self.trainmeter(*submit, "--resume", "--json")
        self.assertIn(b"0 jobs to run", done.stderr)
        self.assertEqual(json.loads(done.stdout)["jobs"][0]["result"]["metrics"], {"score": 1})

    def test_an_earlier_run_of_the_same_id_is_not_taken_for_this_one(self):
        named = variables(TRAINMETER_RUN_ID=self.namespace)
        self.trainmeter(*self.write(job("first", template("steps 5", env=named))))
        endless = pod("second", ENDLESS, env=named)
        endless["spec"]["restartPolicy"] = "Always"
        self.assertIn("timeout of 5s", self.failure(endless, flags=["--timeout", "5s"]))

    def test_each_node_gets_a_job(self):
        self.kubectl("label node node --overwrite pool=test")
        self.env["KUBECONFIG"] = os.environ["KUBECONFIG"]
        benchmark = {
            "name": "accept",
            "nodes": {"selector": {"pool": "test"}},
            "template": job("any", template("steps 15")),
        }
        self.assertRegex(
            self.trainmeter(*self.write(benchmark), "-n", self.namespace).stdout.decode(),
            r"\nnode +unchecked +2 +320.0 samples/s +it has no peer",
        )

    def test_tensorflows_tasks_reach_each_other_by_their_services(self):
        script = """
            for word; do export "${word#--}"; done
            httpd -p 5000 -h /bin
            [ $job_name = ps ] && exec sleep 1000
            for host in $(echo $ps_hosts,${worker_hosts%,*} | tr , ' '); do
                until wget -q -O /dev/null $host/steps; do sleep 1; done
            done
            steps 100
            echo '{"entries": {"entry": [{"name": "'$model'", "wallTime": 12.5}]}}' > $TF_DIST_BENCHMARK_RESULTS_FILE
        """
        config = {
            "benchmark_name": "cnn_1",
            "worker_count": 2,
            "ps_count": 1,
            "args": {"model": "vgg"},
            "docker_file": "D",
        }
        done = self.trainmeter(
            *self.write([{**config, "command": ["sh", "-c", script, "sh"]}]), "--image", IMAGE, "--json"
        )
        result = json.loads(done.stdout)
        self.assertEqual(
            (result["status"], result["metrics"], result["steps"]["observed"]), ("succeeded", {"vgg": 12.5}, 100)
        )
        self.assertEqual(sorted(attempt["member"] for attempt in result["attempts"]), ["ps-0", "worker-0", "worker-1"])
        self.assertRegex(done.stderr.decode(), r"running: step \d+, 320")
        self.assertEqual(self.left(), [])

    def test_an_evaluation_is_listed_by_model_and_version(self):
        load_image(
            "localhost/sync:1",
            shell_image("sync"),
            Entrypoint=["/bin/sh", "-c", "echo 0.93 > $GIT_SYNC_ROOT/$GIT_SYNC_DEST"],
        )
        flags = "--model-name bert --model-version 7 --model-path /m --dataset-path /d --metrics-path /out"
        flags += f" --image {IMAGE} --toleration all"
        flags += " --sync-mode git --sync-source https://git.test/score.git --sync-image localhost/sync:1"
        script = 'mkdir $METRICS_PATH; echo "{\\"accuracy\\": `cat code/score`, \\"of\\": \\"$MODEL_NAME\\"}"'
        script += " > $METRICS_PATH/metrics.json"
        shown = self.trainmeter("evaluate", "model", *flags.split(), script).stdout.decode()
        self.assertRegex(shown, r"model +bert, version 7\n +metrics +accuracy 0.9300, of bert")
        self.assertRegex(self.trainmeter("list").stdout.decode(), r"succeeded .* bert +7 +accuracy 0.9300")
        self.assertIn(b"cannot get a token", self.trainmeter("list", "-n", "default", code=1).stderr)

    def test_a_failing_job_is_told_with_its_log(self):
        said = self.failure(job("broken", template("steps 5; echo CUDA out of memory >&2; exit 3")))
        self.assertRegex(
            said, r"(?s)main in the pod broken-\w+ exited with 3\n.*\| CUDA out of memory.*failed: Job broken failed"
        )
        self.assertEqual(self.wait_for_run("failed")["exit_code"], 3)

    def test_what_keeps_a_job_from_starting_is_the_cause_and_not_the_timeout(self):
        too_large = template("true", resources={"limits": {"nvidia.com/gpu": 1000}})
        too_large["spec"]["nodeSelector"] = {"kubernetes.io/arch": "amd64"}
        self.assertRegex(
            self.failure(job("large", too_large), flags=["--timeout", "4s"]),
            "failed: .*cannot be scheduled.*Insufficient nvidia.com/gpu",
        )
        absent = job("absent", template("true", image="127.0.0.1:1/absent:1"))
        self.assertRegex(
            self.failure(absent, flags=["--stuck-timeout", "2s"]),
            "failed: .*cannot pull the image 127.0.0.1:1/absent:1.*refused",
        )

    def test_the_clusters_objections_come_before_anything_is_created(self):
        newer, unknown = (
            job("a", template("true"), frobnicate=1),
            manifest(
                "XGBoostJob",
                "b",
                "kubeflow.org/v1",
                spec={"xgbReplicaSpecs": {"Master": {"template": template("true")}}},
            ),
        )
        said = self.failure(manifest("ConfigMap", "first"), newer, unknown)
        line = (self.folder / "file.yaml").read_text().split("frobnicate")[0].count("\n") + 1
        self.assertRegex(
            said,
            rf"file.yaml:{line}: the cluster knows no `spec.frobnicate`\nfile.yaml:\d+: the cluster has no XGBoostJob",
        )

    def test_the_timeout_starts_when_the_job_is_admitted(self):
        process = self.start(TRAINMETER, *self.write(job("slow", template(ENDLESS), suspend=True)), "--timeout", "20s")
        self.assertIn(b"queued", process.stderr.readline())
        self.call("sleep", "22")
        self.assertIsNone(process.poll())
        self.kubectl("patch job slow -p", '{"spec": {"suspend": false}}')
        done = self.finish(process, 1)
        self.assertRegex(done.stderr.decode(), r"(?s)\| did 10 steps.*timeout of 20s")
        self.assertEqual((b"terminated" in done.stdout, self.left()), (True, []))

    def test_ctrl_c_removes_what_was_created_and_nothing_else(self):
        self.create(manifest("ConfigMap", "theirs"), pod("bystander", "exec sleep 1000", labels={}))
        submit = self.write(
            manifest("ConfigMap", "theirs"), manifest("ConfigMap", "ours"), job("long", template(ENDLESS))
        )
        process = self.start(TRAINMETER, *submit)
        self.wait_for_steps(10)
        process.send_signal(signal.SIGINT)
        self.finish(process, 130)
        self.assertEqual(self.left(), ["configmap/theirs", "pod/bystander"])

    def test_detach_and_keep(self):
        submit = self.write(job("short", template("steps 5")))
        run = self.trainmeter(*submit, "--detach").stdout.decode().strip()
        self.assertEqual(self.wait_for_run("succeeded")["id"], run)
        self.assertIn(b"Job short is in", self.trainmeter(*submit, code=1).stderr)
        self.trainmeter(*self.write(job("kept", template("steps 5"))), "--keep")
        self.assertEqual(len(self.get("jobs")), 2)

    def test_the_eks_runners_list_with_a_post_job_and_an_archive(self):
        url = install()["AWS_ENDPOINT_URL"]
        bucket = minio.new_bucket(url)
        post = (
            """echo "{\\"$0\\": \\"`cat $KUBEBENCH_EXP_OUTPUT_PATH/own`\\"}" > $KUBEBENCH_EXP_RESULT_PATH/result.json"""
        )
        load_image("localhost/post:1", shell_image("post"), Entrypoint=["/bin/sh", "-c", post], User="4321")
        config = {
            "image": IMAGE,
            "replicas": 1,
            "command": "sh,-c,steps 10; echo seen > $KUBEBENCH_EXP_OUTPUT_PATH/own",
            "postJobImage": "localhost/post:1",
            "postJobArgs": "log",
        }
        minio.request("PUT", f"{bucket}/mpi.yaml", json.dumps(config).encode(), url=url)
        self.create(manifest("Secret", "keys", stringData={"id": minio.KEY, "key": minio.SECRET}))
        secret = {"s3SecretName": "keys", "s3SecretAccesskeyidKeyName": "id", "s3SecretSecretaccesskeyKeyName": "key"}
        experiments = [{"experiment": "first", "trainingJobConfig": f"s3://{bucket}/mpi.yaml"}]
        submit = self.write(
            {
                "name": "nightly",
                "region": "us-east-1",
                "s3ResultPath": f"s3://{bucket}/out/",
                "experiments": experiments,
                **secret,
            }
        )
        process = self.start(TRAINMETER, *submit, env={"AWS_ENDPOINT_URL": url})

        # In the operator's place. The image has no sshd, so there is only the launcher.
        (owner,) = eventually(lambda: self.get("mpijobs"), "the MPIJob")
        launcher = owner["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]
        launcher["spec"]["restartPolicy"] = "Never"
        self.create(*mpi_pods(owner, launcher, None, 0))
        name = owner["metadata"]["name"]
        self.wait_for_job(f"{name}-launcher")
        self.kubectl(
            f"patch mpijob {name} --type merge -p",
            '{"status": {"conditions": [{"type": "Succeeded", "status": "True"}]}}',
        )
        self.finish(process)
        archive = {**install(), "TRAINMETER_STORE": f"s3://{bucket}/out/nightly/experiments"}
        self.assertEqual(
            json.loads(self.trainmeter("show", name, "--json", env=archive).stdout)["metrics"], {"log": "seen"}
        )
        self.trainmeter("verify", env=archive)
