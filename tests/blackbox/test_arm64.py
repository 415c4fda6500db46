"""The arm64 tarball, wheel and images, built here and run under QEMU with the stand-in NVML."""

import functools
import json
import os
import subprocess
import sys
import tarfile
import zipfile

from harness import BINARIES, ROOT, TOOLS, Case, rate, slow, stepping, tier

QEMU, LIBC = "qemu-aarch64", "/usr/aarch64-linux-gnu"
DIST = BINARIES.parent / "dist"
WITH_DEBIANS_RUST = {**os.environ, "RUSTC": "/usr/bin/rustc"}


@functools.cache
def build():
    subprocess.run([ROOT / "release/build", "aarch64"], env=WITH_DEBIANS_RUST, check=True)
    return BINARIES.parent / "aarch64-unknown-linux-gnu/release"


@slow
@tier("arm64", (TOOLS / "arm64.done").exists(), "the toolchain that `tests/run --all` installs")
class Arm64(Case):
    def setUp(self):
        super().setUp()
        self.binaries = build()
        library = ["-shared", "-fPIC", "-w", "-o", "libnvidia-ml.so.1", ROOT / "tests/nvml/standin.c"]
        self.call("aarch64-linux-gnu-gcc", *library)
        self.env |= {"CUDA_VISIBLE_DEVICES": None}

    def assert_measures(self, *program, to=()):
        # The kernel cannot start an arm64 program by itself, so the agent is told how.
        flags = ["--helper", " ".join(map(str, program)), "--run-id", "it", "--flush-timeout", "2m"]
        self.call(*program, "run", *to, *flags, "--", *stepping(80, 0.1, samples=32))
        result = self.wait_for_status("succeeded")
        self.assert_near(rate(result, "samples/s")["steady"], 320, 0.001)
        self.assertEqual([gpu["power_w_mean"] for gpu in result["gpus"]], [300, 400])
        self.assertTrue(result["completeness"]["complete"])

    def emulated(self, binary):
        return QEMU, "-L", LIBC, "-E", f"LD_LIBRARY_PATH={self.folder}:{LIBC}/lib", binary

    def test_the_tarball_writes_a_store_that_this_machine_reads(self):
        with tarfile.open(next(DIST.glob("*aarch64-linux.tar.gz"))) as tar:
            tar.extractall(self.folder, filter="data")
        self.assert_measures(*self.emulated(next(self.folder.glob("*-aarch64-linux/trainmeter"))))
        self.trainmeter("verify")

    def test_the_wheels_agent_delivers_to_a_collector_of_this_machine(self):
        with zipfile.ZipFile(next(DIST.glob("*manylinux_2_34_aarch64.whl"))) as wheel:
            agent = wheel.extract(next(n for n in wheel.namelist() if n.endswith("/trainmeter-agent")), self.folder)
        os.chmod(agent, 0o755)
        self.assert_measures(*self.emulated(agent), to=["--collector", self.collector()[1]])

    def test_one_tag_has_both_architectures_and_the_arm64_agent_brings_all_that_it_needs(self):
        assemble = [sys.executable, "-B", ROOT / "images/assemble.py", "--binaries", BINARIES, self.binaries]
        subprocess.run([*assemble, "--out", self.folder], env=WITH_DEBIANS_RUST, check=True)
        for image in ("agent", "collector"):
            for architecture in ("amd64", "arm64"):
                inspect = ["inspect", "--config", f"oci-archive:trainmeter-{image}.tar"]
                config = json.loads(self.call("skopeo", "--override-arch", architecture, *inspect).stdout)
                self.assertEqual(config["architecture"], architecture)
                self.assertIn("TRAINMETER_ARCHITECTURES=amd64,arm64", config["config"]["Env"])
        (self.folder / "volume").mkdir()
        self.call(QEMU, "trainmeter-agent-arm64/trainmeter/trainmeter-agent", "install", "volume")
        lib = self.folder / "volume/lib"
        loader = [QEMU, lib / "ld.so", "--inhibit-cache", "--library-path", f"{lib}:{self.folder}"]
        self.assert_measures(*loader, lib / "trainmeter-agent", to=["--collector", self.collector()[1]])
