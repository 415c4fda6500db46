"""The agent in other people's images, and their entry points in a real registry."""

import base64
import json
import shutil
import urllib.request
from pathlib import Path

from boot import NODE, image_files, load_image
from kube import DISK, OnCluster, eventually, manifest, old_glibc, pod, shell_image, variables, wait_for_webhook

# bcrypt of the password "open-sesame", which is all that the registry reads.
HTPASSWD = "alice:$2y$04$bbcn3uLRav5cdu0K3/4xDe.qJ/UjiLpHHaOcQh0zoRZTai/Q4Td0G\n"
LOGIN = base64.b64encode(b"alice:open-sesame").decode()
REGISTRY = f"{NODE}:5000"


def ask_registry(method, path, body=None, kind="application/octet-stream"):
    url = path if path.startswith("http") else f"http://{REGISTRY}/v2/{path}"
    request = urllib.request.Request(
        url, body, {"authorization": f"Basic {LOGIN}", "content-type": kind}, method=method
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.headers
    except urllib.error.URLError as error:
        assert not isinstance(error, urllib.error.HTTPError), error
        return None


class Images(OnCluster):
    def output(self, image, script, **container):
        self.create(pod("it", script, image=image, **container))
        result = self.wait_for_run("succeeded")
        return result, self.file(result, "output/worker-0.log")

    def test_an_image_with_one_static_program(self):
        (root := self.folder / "root").mkdir()
        shutil.copy("/bin/busybox", root / "echo")
        load_image("localhost/scratch:1", root)
        self.assertEqual(
            self.output("localhost/scratch:1", "", command=["/echo"], args=["a  b", "$$(c)"])[1], "a  b $(c)\n"
        )

    def test_musl_and_a_preloaded_library_of_its_own(self):
        loader = "lib/ld-musl-x86_64.so.1"
        load_image(
            "localhost/musl:1", shell_image("musl", (f"/{loader}", loader)), Env=["PATH=/bin", f"LD_PRELOAD=/{loader}"]
        )
        result, output = self.output("localhost/musl:1", f"/{loader} 2>&1 | head -n 1; echo $LD_PRELOAD; steps 15")
        self.assertEqual((output, len(result["gpus"])), (f"musl libc (x86_64)\n/{loader}\ndid 15 steps\n", 2))

    def test_glibc_2_17_on_the_library_path_and_preloaded(self):
        files = (old_glibc() / "lib64", "lib64"), (old_glibc() / "usr/bin/getconf", "bin/getconf")
        load_image("localhost/centos:7", shell_image("centos", *files), Env=["PATH=/bin"])
        script = "/bin/getconf GNU_LIBC_VERSION; echo $LD_LIBRARY_PATH $LD_PRELOAD; steps 15"
        env = variables(LD_LIBRARY_PATH="/lib64", LD_PRELOAD="libSegFault.so")
        result, output = self.output("localhost/centos:7", script, env=env)
        self.assertEqual(output, "glibc 2.17\n/lib64 libSegFault.so\ndid 15 steps\n")
        self.assertEqual([gpu["power_w_mean"] for gpu in result["gpus"]], [300, 400])

    def test_a_variable_that_the_agent_refuses_leaves_the_job_unmeasured(self):
        self.create(pod("it", "steps 3", env=variables(TRAINMETER_SAMPLES_PER_STEP="many")))
        self.wait_for_pods("Succeeded")
        self.assertRegex(self.kubectl("logs it -c main"), "(?s)runs unmeasured.*did 3 steps")

    def test_an_entry_point_in_a_registry_that_wants_a_login(self):
        (self.folder / "htpasswd").write_text(HTPASSWD)
        auth = {"htpasswd": {"realm": "test", "path": "htpasswd"}}
        config = {"version": 0.1, "storage": {"inmemory": {}}, "http": {"addr": REGISTRY}, "auth": auth}
        (self.folder / "registry.yml").write_text(json.dumps(config))
        with (DISK / "registry.log").open("w") as log:
            self.start("docker-registry", "serve", "registry.yml", stdout=log, stderr=log)
        eventually(lambda: ask_registry("GET", ""), "the registry")
        image, root = f"{REGISTRY}/private:1", shell_image("private")
        settings = {"Env": ["PATH=/bin"], "Entrypoint": ["echo", "$(entry)"], "Cmd": ["default"]}
        load_image(image, root, **settings)
        *blobs, (_, described) = [file for file in image_files(root, image, settings).items() if "blobs" in file[0]]
        for path, content in blobs:
            upload = ask_registry("POST", "private/blobs/uploads/")["location"]
            ask_registry("PUT", f"{upload}&digest=sha256:{path.rpartition('/')[2]}", content)
        ask_registry("PUT", "private/manifests/1", described, json.loads(described)["mediaType"])
        logins, bare = json.dumps({"auths": {REGISTRY: {"auth": LOGIN}}}), pod("it", "", image=image, command=None)

        (self.folder / "pod.json").write_text(json.dumps(bare))
        inject = [
            "inject",
            "-f",
            "pod.json",
            "--collector",
            "http://collector:7447",
            "--insecure-registry",
            REGISTRY,
            "--json",
        ]
        self.assertIn(b"docker login", self.trainmeter(*inject, code=1).stderr)
        (self.folder / ".docker").mkdir()
        (self.folder / ".docker/config.json").write_text(logins)
        command = json.loads(self.trainmeter(*inject).stdout)["spec"]["containers"][0]["command"]
        self.assertEqual(command[-4:], ["--", "echo", "$$(entry)", "default"])

        refused = json.loads(self.kubectl("create --dry-run=server -o json -f -", input=json.dumps(bare)))
        self.assertIn("wants a login", refused["metadata"]["annotations"]["trainmeter.dev/status"])
        self.create(
            manifest("Secret", "login", type="kubernetes.io/dockerconfigjson", stringData={".dockerconfigjson": logins})
        )
        bare["spec"]["imagePullSecrets"] = [{"name": "login"}]
        self.create(bare)
        self.assertEqual(self.file(self.wait_for_run("succeeded"), "output/worker-0.log"), "$(entry) default\n")

        # Anybody else who reaches the webhook is not told what the API server was.
        request = {"uid": "1", "operation": "CREATE", "kind": {"kind": "Pod"}, "namespace": self.namespace}
        (self.folder / "review.json").write_text(json.dumps({"request": {**request, "object": bare}}))
        service = "/api/v1/namespaces/trainmeter/services/https:trainmeter-webhook:443/proxy"
        for path in ("/mutate", "/mutate/guess"):
            answer = json.loads(self.kubectl(f"create --raw {service}{path} -f {self.folder}/review.json"))
            self.assertIn("wants a login", answer["response"]["warnings"][0])


class Architectures(OnCluster):
    # Other tests' pods could be taken for ones that may run on its node.
    is_disruptive = True

    def submitted_by_an_editor(self, *flags):
        """Who may not list nodes."""
        config = json.loads(Path(self.env["KUBECONFIG"]).read_text())
        config["users"][0]["user"] |= {"as": "alice", "as-groups": ["system:authenticated"]}
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        submit = ["submit", "-n", self.namespace, "-f", "-", *flags]
        file = json.dumps(pod("it", "true")).encode()
        return self.trainmeter(*submit, input=file, env={"KUBECONFIG": "kubeconfig"}, code=1).stderr.decode()

    def test_a_pod_that_may_run_where_the_image_does_not_is_left_alone(self):
        def status(**spec):
            trial = pod("trial", "true")
            trial["spec"] |= spec
            made = json.loads(self.kubectl("create --dry-run=server -o json -f -", input=json.dumps(trial)))
            self.assertEqual(
                "initContainers" in made["spec"], made["metadata"]["annotations"]["trainmeter.dev/status"] == "injected"
            )
            return made["metadata"]["annotations"]["trainmeter.dev/status"]

        self.assertRegex(status(nodeSelector={"kubernetes.io/arch": "arm64"}), "not injected: it may run on arm64")
        # A pool that is scaled to zero may be of any architecture.
        self.assertRegex(status(nodeSelector={"pool": "empty"}), "not injected: it may run on a new node")
        self.assertEqual(status(nodeSelector={"pool": "empty", "kubernetes.io/arch": "amd64"}), "injected")
        made = json.loads(self.kubectl("create --dry-run=server -o json -f -", input=json.dumps(pod("trial", "true"))))
        self.assertEqual(made["spec"]["nodeSelector"], {"kubernetes.io/arch": "amd64"})
        self.kubectl("create rolebinding alice --clusterrole edit --user alice")
        self.assertIn("the nodes cannot be listed", self.submitted_by_an_editor("--architectures", "amd64"))
        self.addCleanup(wait_for_webhook)
        self.addCleanup(self.kubectl, "delete node grace")
        self.create(manifest("Node", "grace", labels={"kubernetes.io/arch": "arm64"}))
        eventually(lambda: "it may run on arm64" in status(), "the webhook to see the node")
        self.assertIn("it may run on arm64", self.submitted_by_an_editor())
        for selector in ({"kubernetes.io/arch": "amd64"}, {"kubernetes.io/hostname": "node"}):
            self.assertEqual(status(nodeSelector=selector), "injected")
