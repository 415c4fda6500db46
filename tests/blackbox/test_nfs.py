"""The store's suite, replicas and the archive on real NFS, in a virtual machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import BINARIES, ROOT, TOOLS, Case, tier
from standin import library_folder

NEEDED = ["qemu-system-x86_64", "rpc.nfsd", "modprobe", "cpio", "busybox"]
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


@tier(
    "nfs",
    (TOOLS / "kernel.done").exists() and all(shutil.which(name, path=PATH) for name in NEEDED),
    "qemu, nfs-utils and Debian's kernel, which `tests/run --all` installs as root",
)
class Nfs(Case):
    def test_in_a_virtual_machine(self):
        library_folder(False)
        settings = [f"TEST_BINARIES={BINARIES}", f"TEST_TOOLS={TOOLS}", "TEST_PATIENCE_S=600"]
        settings.append(f"TEST_SLOW={os.environ.get('TEST_SLOW', '')}")
        inside = ["env", *settings, sys.executable, "-B", Path(__file__).with_name("on_nfs.py")]
        done = subprocess.run(
            [ROOT / "tests/nfs/boot", TOOLS / "kernel", *inside],
            env={"PATH": PATH},
            capture_output=True,
            text=True,
            timeout=2400,
            check=False,
        )
        print(done.stdout)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertRegex(done.stdout, r"Ran \d\d tests in \S+\s+OK\s")
