"""What `submit` and `evaluate` make of files and flags, with no cluster."""

import json

import minio
from harness import READERS, ROOT, Case, readers

# Nothing listens there, so its entry point cannot be looked up.
IMAGE = "127.0.0.1:1/job:1"
TENSORFLOW = """\
- benchmark_name: "cnn/Res_net"
  args: &args
    model: resnet50
    learning_rate: 1e-4
  env_vars: {DEBUG: 1}
  worker_count: "2"
  ps_count: 1
  gpus_per_machine: 4
  docker_file: Dockerfile.cnn
- benchmark_name: second
  image: 127.0.0.1:1/own:1
  args: {<<: *args, task_index: 7}
  worker_count: 2
  ps_count: 1
  port: 2222
  use_cluster_spec: true
  docker_file: Dockerfile.cnn
"""
MPI = f"name: ring_1\nimage: {IMAGE}\nreplicas: '2'\ngpusPerReplica: 4\ncommand: mpirun,-mca,btl,^openib\nargs: null\n"
EVALUATE = ["evaluate", "--model-name", "bert", "--model-path", "/m", "--dataset-path", "/d", "--metrics-path", "/out/"]


def environment(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def job_command(container):
    return container["command"][container["command"].index("--") + 1 :] + container.get("args", [])


class DryRun(Case):
    def manifests(self, *arguments):
        self.last = self.trainmeter(arguments[0], "--dry-run", "--json", *arguments[1:])
        printed = json.loads(self.last.stdout)
        return printed.get("items", [printed])

    def submit(self, content, *flags, name="file.yaml"):
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.manifests("submit", "-f", name, *flags)

    def mistakes(self, content, *flags):
        (self.folder / "f").write_text(content)
        done = self.trainmeter("submit", "-f", "f", "--dry-run", *flags, code=1)
        self.assertEqual(done.stdout, b"")
        return done.stderr.decode().splitlines()[1:]

    def test_tensorflows_configs_as_people_save_them(self):
        flags = ["--image", IMAGE, "--entrypoint", "python cnn.py", "--use_shared_volume", "--request-load-balancer"]
        flags += ["--cuda_lib_dir", "/lib64", "--nvidia-lib-dir", "/nv"]
        for saved in (
            TENSORFLOW.encode(),
            TENSORFLOW.replace("\n", "\r\n").encode("utf-8-sig"),
            TENSORFLOW.encode("utf-16"),
        ):
            made = {(one["kind"], one["metadata"]["name"]): one for one in self.submit(saved, *flags)}
            self.assertEqual(len(made), 12)
            worker, server, second = (
                made["Pod", name]["spec"]["containers"][0]
                for name in ("cnn-res-net-worker1", "cnn-res-net-ps0", "second-worker0")
            )
            hosts = "--worker_hosts=cnn-res-net-worker0:5000,cnn-res-net-worker1:5000 --ps_hosts=cnn-res-net-ps0:5000"
            own = "--model=resnet50 --learning_rate=1e-4"
            self.assertEqual(
                " ".join(job_command(worker)), f"python cnn.py --job_name=worker --task_index=1 {hosts} {own}"
            )
            cluster = "--cluster_spec=worker|second-worker0:2222;second-worker1:2222,ps|second-ps0:2222"
            self.assertEqual(
                (second["image"], " ".join(second["args"])),
                ("127.0.0.1:1/own:1", f"--job_name=worker --task_index=7 {cluster} {own}"),
            )
            self.assertEqual((worker["resources"]["limits"], "resources" in server), ({"nvidia.com/gpu": 4}, False))
            wanted = {
                "DEBUG": "1",
                "TF_DIST_BENCHMARK_NAME": "cnn-Res-net",
                "TRAINMETER_LEAD": "true",
                "TRAINMETER_AGENTS": "3",
            }
            self.assertLessEqual(wanted.items(), environment(worker).items())
            self.assertIn("/usr/lib/nvidia", environment(worker)["LD_LIBRARY_PATH"])
            paths = {mount["mountPath"] for mount in worker["volumeMounts"]}
            self.assertLessEqual({"/shared", "/usr/lib/nvidia", "/usr/lib/cuda/libcuda.so.1"}, paths)
            service = made["Service", "second-ps0"]["spec"]
            selected = [
                name
                for (kind, name), one in made.items()
                if kind == "Pod" and service["selector"].items() <= one["metadata"]["labels"].items()
            ]
            self.assertEqual((selected, service["type"]), (["second-ps0"], "LoadBalancer"))

    def test_every_mistake_is_told_at_once(self):
        wrong = TENSORFLOW.replace('worker_count: "2"', "workers_count: 2").replace("port: 2222", "port: http")
        expected = [
            "f:1: `worker_count` is missing",
            "f:6: `workers_count` is not a key here; the nearest is `worker_count`",
            "f:9: build and push Dockerfile.cnn, and name the image with --image or the key `image`",
            "f:15: `port` must be a whole number from 0 to 65535",
        ]
        self.assertEqual(self.mistakes(wrong), expected)
        self.assertEqual(
            self.mistakes(MPI.replace("gpusPer", "gpuPer")),
            ["f:4: `gpuPerReplica` is not a key here; the nearest is `gpusPerReplica`"],
        )
        example = (ROOT / "examples/mpijob.yaml").read_text()
        self.assertRegex(
            self.mistakes(example.replace("resources:", "resouces:"))[0], r"f:\d\d: .* nearest is `resources`"
        )
        self.assertRegex(
            self.mistakes(example.replace("kind: MPIJob", "kind: MpiJob"))[0], "f:7: .* nearest is `MPIJob`"
        )
        self.assertEqual(self.mistakes("# nothing\n"), ["f: there is no job in it"])

    def test_what_no_cluster_would_take_is_refused_without_one(self):
        container = {"name": "c", "image": IMAGE, "command": ["x"]}
        pod = json.dumps(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [container]}}
        )
        self.assertEqual(self.mistakes(f"{pod}\n---\n{pod}"), ["f:3: the file has Pod p twice"])
        self.assertEqual(self.mistakes(MPI.replace("'2'", "'0'")), ["f:3: `replicas` must be 1 or more"])
        self.assertIn("needs --post-job-image", self.mistakes(MPI, "--post-job-args", "a")[0])
        for flags, code, words in [("-d a -d b", 1, b"two volumes"), ("--port 0", 2, b"port"), ("-n A_b", 2, b"small")]:
            self.assertIn(words, self.trainmeter("submit", "-f", "f", "--dry-run", *flags.split(), code=code).stderr)

    def test_a_repeated_key_is_told(self):
        self.submit(f"{MPI}replicas: 3\n")
        self.assertIn(b"file.yaml:7: this key is given twice", self.last.stderr)

    def test_a_long_prefix_keeps_benchmarks_apart(self):
        objects = self.submit(TENSORFLOW, "--image", IMAGE, "--entrypoint", "x", "--name-prefix", "nightly" * 9)
        names = [found["metadata"]["name"] for found in objects if found["kind"] == "Service"]
        self.assertEqual((len(set(names)), max(map(len, names))), (6, 60))

    def test_kubebenchs_mpi_parameters(self):
        (job,) = self.submit(MPI, "--data", "imagenet", "-n", "team")
        self.assertRegex(job["metadata"]["name"], r"^ring-1-\d{12}-\w{4}$")
        self.assertEqual(
            (job["kind"], job["metadata"]["namespace"], job["spec"]["slotsPerWorker"]), ("MPIJob", "team", 4)
        )
        launcher, worker = (job["spec"]["mpiReplicaSpecs"][role] for role in ("Launcher", "Worker"))
        self.assertEqual(
            job_command(launcher["template"]["spec"]["containers"][0]), ["mpirun", "-mca", "btl", "^openib"]
        )
        (container,) = worker["template"]["spec"]["containers"]
        self.assertEqual((worker["replicas"], job_command(container)), (2, ["/usr/sbin/sshd", "-De"]))
        self.assertEqual(environment(container)["KUBEBENCH_EXP_ID"], job["metadata"]["name"])
        self.assertEqual([mount["mountPath"] for mount in container["volumeMounts"]].count("/kubebench/data"), 1)

    def test_kubebenchs_tf_parameters_are_left_to_the_webhook_if_the_image_is_out_of_reach(self):
        (job,) = self.submit(
            f"image: {IMAGE}\nargs: --a=1,--b\nnum_worker: 2\nnum_ps: 1\nbatch_size: 8\nnum_gpus: 2\nxla: true\n",
            name="cnn.yaml",
        )
        worker, server = (job["spec"]["tfReplicaSpecs"][role] for role in ("Worker", "PS"))
        (container,) = worker["template"]["spec"]["containers"]
        self.assertEqual((job["metadata"]["name"][:4], worker["replicas"], server["replicas"]), ("cnn-", 2, 1))
        self.assertEqual(container["args"], ["--batch_size=8", "--num_gpus=2", "--xla=true", "--a=1", "--b"])
        self.assertEqual(container["resources"]["limits"], {"nvidia.com/gpu": 2})
        self.assertEqual(worker["template"]["metadata"]["labels"]["trainmeter.dev/inject"], "true")
        self.assertEqual(self.last.stderr.count(b"left to the webhook"), 1)

    @minio.s3
    def test_the_eks_runners_jsonnet_with_configs_on_s3_and_beside_it(self):
        bucket = minio.new_bucket()
        minio.request("PUT", f"{bucket}/config/mpi.yaml", MPI.encode())
        (self.folder / "mpi.yaml").write_text(MPI)
        self.env |= minio.variables()
        params = f"""{{
          global: {{}},
          components: {{
            // The runner's own.
            workflows: {{
              namespace: 'bench', region: 'us-east-1', trainingDatasetVolume: 'imagenet', storageBackend: 'fsx',
              experiments: [
                {{experiment: 'first', trainingJobConfig: 's3://{bucket}/config/mpi.yaml', trainingJobPkg: 'mpi-job',}},
                {{experiment: 'second', trainingJobConfig: 'mpi.yaml'}},
              ],
            }},
          }},
        }}"""
        jobs = self.submit(params, name="params.libsonnet")
        self.assertEqual(
            [(job["metadata"]["name"].split("-")[0], job["metadata"]["namespace"]) for job in jobs],
            [("first", "bench"), ("second", "bench")],
        )
        self.assertIn('"claimName": "imagenet"', json.dumps(jobs[0]))

    def test_arenas_flags(self):
        flags = "model --image i --gpus 2 --memory 1Gi -e A=b=c -a x=y --label team=nlp"
        flags += " --selector gpu=h100 --toleration all"
        flags += " --model-version 3 -d models:/m --data-dir /mnt/d:/d --image-pull-secret login --name my-eval"
        flags += " --sync-mode git --sync-source https://git.test/team/code.git"
        (job,) = self.manifests(*EVALUATE, *flags.split(), "python eval.py $MODEL_PATH")
        spec = job["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        self.assertEqual(
            (job["metadata"]["name"], job_command(container)), ("my-eval", ["sh", "-c", "python eval.py $MODEL_PATH"])
        )
        wanted = {
            "A": "b=c",
            "MODEL_VERSION": "3",
            "METRICS_PATH": "/out/",
            "JOB_ID": job["metadata"]["labels"]["jobId"],
        }
        self.assertLessEqual(wanted.items(), environment(container).items())
        self.assertEqual(container["resources"]["limits"], {"memory": "1Gi", "nvidia.com/gpu": "2"})
        self.assertEqual(
            (spec["tolerations"], spec["nodeSelector"], spec["imagePullSecrets"]),
            ([{"operator": "Exists"}], {"gpu": "h100"}, [{"name": "login"}]),
        )
        self.assertLessEqual({"/m", "/d", "/root/code"}, {mount["mountPath"] for mount in container["volumeMounts"]})
        self.assertEqual(environment(spec["initContainers"][0])["GIT_SYNC_DEST"], "code")
        refused = self.trainmeter(*EVALUATE, "--image", "i", "--toleration", "gpu", "--dry-run", "--", "true", code=2)
        self.assertIn(b"KEY=VALUE:EFFECT,OPERATOR", refused.stderr)

    def test_the_examples(self):
        for name, count in [("pytorch-ddp", 17), ("mpijob", 1), ("nccl-tests", 1)]:
            made = self.manifests("submit", "-f", ROOT / f"examples/{name}.yaml")
            self.assertEqual(len(made), count)
            for job in (one for one in made if one["kind"].endswith("Job")):
                added = [name in json.dumps(job) for name in ("trainmeter-install", "trainmeter-ship")]
                self.assertEqual(added, [True, job["kind"] == "Job"])

    @readers
    def test_the_schema_accepts_the_examples_and_refuses_a_slip(self):
        script = """if True:
            import json, sys, jsonschema, yaml
            schema = jsonschema.Draft202012Validator(json.load(open(sys.argv[1])))
            for path in sys.argv[2:]:
                benchmark = next(yaml.safe_load_all(open(path)))
                print(schema.is_valid(benchmark), schema.is_valid({**benchmark, "repeats": 0}))
        """
        files = [
            ROOT / path
            for path in ("kubernetes/benchmark.schema.json", "examples/pytorch-ddp.yaml", "examples/nccl-tests.yaml")
        ]
        self.assertEqual(self.call(READERS, "-c", script, *files).stdout, b"True False\n" * 2)
