"""Pods in which real PyTorch trains, under real Open MPI, sshd, torchrun and Ray."""

import functools
import itertools
import secrets
import statistics

from boot import load_image
from harness import ROOT, TOOLS, rate
from kube import DISK, LABEL, OnCluster, shell_image, variables
from standin import uuid

IMAGE = "localhost/training:1"
FRAMEWORKS, JOBS = TOOLS / "frameworks", ROOT / "tests/blackbox/jobs"
# The image has no libc and no Python, so the pods get the machine's.
BORROWED = [FRAMEWORKS, JOBS, "/lib64", "/lib/x86_64-linux-gnu"]
USER, HOME = 1000, "/home/mpiuser"
SSHD_CONFIG = 'Port 2222\nStrictModes no\nPidFile none\nHostKey {}/.ssh/id_rsa\nSetEnv OWN="a b" USER_SET=1\n'
TEXTS = {
    "etc/passwd": f"root:x:0:0::/root:/bin/sh\nsshd:x:99:99::/:/bin/false\nmpiuser:x:{USER}:{USER}::{HOME}:/bin/sh\n",
    "etc/ssh/ssh_config": "Port 2222\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n",
    "etc/ssh/sshd_config": SSHD_CONFIG.format("/root"),
    f"{HOME[1:]}/.sshd_config": SSHD_CONFIG.format(HOME),
    "run/sshd/empty": "",
}


@functools.cache
def load_training_image():
    programs = [(TOOLS / "sshd/usr/sbin/sshd", "usr/sbin/sshd"), ("/usr/bin/ssh", "bin/ssh"), ("/bin/bash", "bin/bash")]
    root = shell_image("training", *programs)
    for path, text in TEXTS.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    load_image(IMAGE, root, Env=[f"PATH={FRAMEWORKS}/bin:/bin", "PYTHONDONTWRITEBYTECODE=1"])


class Training(OnCluster):
    level = "privileged"
    # It times steps, which other pods would disturb.
    is_disruptive = True

    def setUp(self):
        super().setUp()
        load_training_image()
        self.shared = DISK / f"shared-{secrets.token_hex(4)}"
        self.shared.mkdir()
        self.shared.chmod(0o777)

    def script(self, steps, words):
        return [str(JOBS / "across_pods.py"), str(self.shared), str(steps), *words.split()]

    def template(self, name, command=None, gpu=None, annotations=None, user=0, **env):
        """`gpu` is the stand-in's number for the pod's one GPU, or the pod's field that holds it."""
        paths = [str(path) for path in (*BORROWED, self.shared)]
        env = variables(**env, **({"NVML_STANDIN": "gpus=0"} if gpu is None else {}))
        if gpu is not None:
            given = {"value": str(gpu)} if isinstance(gpu, int) else {"valueFrom": {"fieldRef": {"fieldPath": gpu}}}
            env.append({"name": "CUDA_VISIBLE_DEVICES", **given})
        container = {
            "name": name,
            "image": IMAGE,
            "env": env,
            "volumeMounts": [{"name": f"v{index}", "mountPath": path} for index, path in enumerate(paths)],
            **({"command": command} if command else {}),
        }
        container["volumeMounts"].append({"name": "tmp", "mountPath": "/tmp"})
        volumes = [{"name": f"v{index}", "hostPath": {"path": path}} for index, path in enumerate(paths)]
        annotations = {f"trainmeter.dev/{key}": value for key, value in (annotations or {}).items()}
        spec = {
            "restartPolicy": "Never",
            "securityContext": {"runAsUser": user},
            "containers": [container],
            "volumes": [*volumes, {"name": "tmp", "emptyDir": {}}],
        }
        return {"metadata": {"labels": dict(LABEL), "annotations": annotations}, "spec": spec}

    def wait_for_end(self, status):
        (result,) = self.wait_for_runs(lambda run: run["status"] in ("succeeded", "failed"))
        logs = self.kubectl("logs -l trainmeter.dev/inject --prefix --tail 40", check=False).stdout
        self.assertEqual(result["status"], status, logs)
        return result

    def assert_measured(self, result, steps):
        """Against the job's own clock, after the warm-up and without the restarts."""
        clocks = [[float(line) for line in path.read_text().split()] for path in sorted(self.shared.glob("clock-*"))]
        clocks = [
            clock[max(result["steps"]["warmup"] if index == 0 else 0, 2) - 1 :] for index, clock in enumerate(clocks)
        ]
        own = 1 / statistics.mean(end - start for clock in clocks for start, end in itertools.pairwise(clock))
        steady = rate(result, "steps/s")["steady"]
        print(f"{self.id()}: {steady} steps/s, and {own:.4f} by its own clock", flush=True)
        self.assert_near(steady, own, 0.02)
        self.assertEqual(result["steps"]["last"], steps)
        self.assertEqual(sorted(gpu["uuid"] for gpu in result["gpus"]), [uuid(0), uuid(1)])

    def assert_hang_is_named(self, member):
        def hangs(run):
            return [
                one
                for one in run["findings"]
                if one["kind"] == "hang"
                and "read_next_shard" in one["message"]
                and "wait" in one["message"].partition(": ")[2]
            ]

        (hang,) = hangs(self.wait_for_runs(hangs)[0])
        self.assertIn(
            (hang["evidence"].get("rank"), hang["evidence"].get("member")), [(1, one) for one in member], hang
        )
