"""The tests of tests/cluster, on a real Kubernetes."""

import os
import subprocess
import sys

from harness import BINARIES, ROOT, TOOLS, Case, tier

CAN_BOOT = (TOOLS / "kubernetes.done").exists() and os.geteuid() == 0


@tier("cluster", CAN_BOOT, "root, and the Kubernetes that `tests/run --all` installs")
class Cluster(Case):
    def test_on_a_real_cluster(self):
        python = [sys.executable, "-B"]
        command = [
            *python,
            ROOT / "tests/cluster/boot.py",
            TOOLS / "kubernetes",
            *python,
            ROOT / "tests/cluster/main.py",
        ]
        env = {**os.environ, "TEST_BINARIES": str(BINARIES), "TEST_TOOLS": str(TOOLS)}
        self.assertEqual(subprocess.call(command, env=env, stdin=subprocess.DEVNULL, timeout=3600), 0)
