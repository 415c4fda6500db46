"""What the cluster's tests share: images, the chart on MinIO, and a namespace for each test."""

import base64
import functools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import minio
from boot import NODE, load_image, run
from harness import BINARIES, PATIENCE_S, ROOT, TOOLS, Case
from standin import library_folder

DISK = Path(os.environ["CLUSTER_DISK"])
CHART = str(ROOT / "kubernetes/chart")
IMAGE = "localhost/job:1"
LABEL = {"trainmeter.dev/inject": "true"}
LEASE_S = 15
# So that many pods fit on two cores.
SMALL = {"agent": {"cpu": "100m"}, "collector": {"lease": f"{LEASE_S}s"}}
# Those with which the chart is installed.
VALUES = {}


def call(*command, input=None, check=True):
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=2 * PATIENCE_S, check=False)
    assert done.returncode == 0 or not check, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout if check else done


def kubectl(line, *more, **options):
    return call("kubectl", *line.split(), *more, **options)


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return found


def manifest(kind, name, api="v1", labels=None, **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels or {}}, **fields}


def create(namespace, *objects):
    return [json.loads(kubectl(f"create -n {namespace} -o json -f -", input=json.dumps(one))) for one in objects]


def new_namespace(name, level="restricted"):
    create(name, manifest("Namespace", name, labels={"pod-security.kubernetes.io/enforce": level}))
    eventually(lambda: kubectl(f"get -n {name} serviceaccount -o name"), "the namespace's account")


def helm(verb, namespace, values, *flags):
    words = ["helm", verb, "trainmeter", CHART, "-n", namespace, "-f", "-", *flags]
    return call(*words, *([] if verb == "template" else ["--wait"]), input=json.dumps(values))


def shell_image(name, *files):
    """Busybox, the `steps` job, and the stand-in NVML where the container toolkit would put the real one."""
    root = DISK / "images" / name
    for folder in ("bin", "usr/lib64"):
        (root / folder).mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin")
    for applet in set(call("/bin/busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    shutil.copy(Path(__file__).with_name("steps"), root / "bin")
    shutil.copy(Path(library_folder(False), "libnvidia-ml.so.1"), root / "usr/lib64")
    for source, path in files:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, root / path)
    return root


def define_kind(kind, group, version):
    """The kind without its operator, which cannot be had here."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    create(
        "default",
        manifest("CustomResourceDefinition", f"{kind.lower()}s.{group}", "apiextensions.k8s.io/v1", spec=spec),
    )


def let_editors_use(group):
    """As an operator's own manifests do."""
    labels = {"rbac.authorization.k8s.io/aggregate-to-edit": "true"}
    rules = [{"apiGroups": [group], "resources": ["*"], "verbs": ["*"]}]
    create("default", manifest("ClusterRole", group, "rbac.authorization.k8s.io/v1", labels, rules=rules))


@functools.cache
def install():
    """Returns the variables with which to read the collector's store."""
    shutil.rmtree(DISK / "images", ignore_errors=True)
    call(sys.executable, "-B", ROOT / "images/assemble.py", "--binaries", BINARIES, "--out", DISK / "images")
    for tar in (DISK / "images").glob("*.tar"):
        run("ctr --namespace k8s.io images import", tar)
    load_image(IMAGE, shell_image("job"), Env=["PATH=/bin"])
    gpus = [
        {"op": "add", "path": f"/status/capacity/nvidia.com~1{name}", "value": "64"} for name in ("gpu", "mig-1g.10gb")
    ]
    kubectl("patch node node --subresource status --type json -p", json.dumps(gpus))
    define_kind("MPIJob", "kubeflow.org", "v2beta1")
    for kind, group in [
        ("TFJob", "kubeflow.org"),
        ("PyTorchJob", "kubeflow.org"),
        ("RayJob", "ray.io"),
        ("RayCluster", "ray.io"),
    ]:
        define_kind(kind, group, "v1")
    define_kind("JobSet", "jobset.x-k8s.io", "v1alpha2")
    let_editors_use("kubeflow.org")

    url = minio.serve(host=NODE)
    store = f"s3://{minio.new_bucket(url)}/runs"
    keys = {"AWS_ACCESS_KEY_ID": minio.KEY, "AWS_SECRET_ACCESS_KEY": minio.SECRET}
    new_namespace("trainmeter")
    create("trainmeter", manifest("Secret", "aws-secret", stringData=keys))
    webhook = {"replicas": 1, "readPullSecrets": True, "insecureRegistries": [f"{NODE}:5000"]}
    values = {"store": {"kind": "s3"}, "s3": {"url": store, "endpoint": url}, "webhook": webhook}
    VALUES.update(SMALL | values)
    helm("install", "trainmeter", VALUES)
    wait_for_webhook()
    return {**keys, "AWS_ENDPOINT_URL": url, "TRAINMETER_STORE": store}


def wait_for_webhook():
    trial = json.dumps(pod("trial", "true"))
    eventually(lambda: "trainmeter-ship" in kubectl("create --dry-run=server -o json -f -", input=trial), "the webhook")


def template(script, annotations=None, labels=LABEL, **container):
    """It passes Pod Security `restricted`, and has a read-only root."""
    security = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "securityContext": security, **container}
    spec = {
        "restartPolicy": "Never",
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1234, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [main],
    }
    return {"metadata": {"labels": dict(labels), "annotations": annotations or {}}, "spec": spec}


def pod(name, script, **options):
    made = template(script, **options)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **made["metadata"]}, "spec": made["spec"]}


def job(name, pod_template, **spec):
    return manifest("Job", name, "batch/v1", spec={"backoffLimit": 0, "template": pod_template, **spec})


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def members(result):
    return sorted(attempt["member"] for attempt in result["attempts"])


def old_glibc():
    return next(TOOLS.glob("kubernetes/*/sysroot"))


class OnCluster(Case):
    level = "restricted"
    # It stops something that the other tests need.
    is_disruptive = False

    def setUp(self):
        super().setUp()
        self.env |= {"KUBECONFIG": os.environ["KUBECONFIG"]}
        self.namespace = f"test-{secrets.token_hex(4)}"
        new_namespace(self.namespace, self.level)
        self.addCleanup(self.kubectl, "delete jobs,pods --all --wait=false --grace-period=1")

    def kubectl(self, line, *more, **options):
        return kubectl(f"-n {self.namespace} {line}", *more, **options)

    def create(self, *objects):
        return create(self.namespace, *objects)

    def get(self, what):
        found = json.loads(self.kubectl(f"get {what} -o json"))
        return found.get("items", found)

    def wait_for_pods(self, phase, count=1):
        def pods():
            found = [pod for pod in self.get("pods") if pod["status"]["phase"] == phase]
            return len(found) == count and found

        try:
            return eventually(pods, f"{count} pods to be {phase}")
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.kubectl('describe pods')}") from None

    def wait_for_job(self, name):
        self.kubectl(f"wait job/{name} --for condition=Complete --timeout {PATIENCE_S}s")

    def runs(self):
        listed = json.loads(self.trainmeter("list", "--json", "--whole", env=install()).stdout)
        return [run for run in listed if run.get("namespace") == self.namespace]

    def wait_for_runs(self, is_ready, count=1):
        """Once so many of the namespace's runs are ready, there may be no others."""
        try:
            eventually(lambda: sum(map(bool, map(is_ready, self.runs()))) >= count, "the runs")
        except AssertionError as error:
            logs = self.kubectl("logs -l trainmeter.dev/inject --all-containers --prefix", check=False).stdout
            raise AssertionError(f"{error}\n{json.dumps(self.runs())[:6000]}\n{logs}") from None
        runs = self.runs()
        self.assertEqual(len(runs), count, runs)
        return runs

    def wait_for_run(self, status):
        return self.wait_for_runs(lambda run: run["status"] == status)[0]

    def wait_for_steps(self, count):
        return self.wait_for_runs(lambda run: run["steps"]["observed"] >= count)[0]

    def file(self, result, path):
        def read():
            store, url = install()["TRAINMETER_STORE"].removeprefix("s3://"), install()["AWS_ENDPOINT_URL"]
            try:
                return minio.request("GET", f"{store}/{result['id']}/{path}", url=url).decode()
            except OSError:
                return None

        return eventually(read, path)

    def secret(self, name, key):
        return base64.b64decode(self.get(f"secret/{name}")["data"][key]).decode()
