"""Runs in the machine that test_nfs.py boots. The product writes through a client, and we look at the server."""

import subprocess
import sys
import time
import unittest
from pathlib import Path

import test_delivery
import test_ranks
import test_store
from backends import InDirectory
from harness import AGENT, TRAINMETER, Case, chosen, slow, stepping, wait_for

CLIENTS = [Path("/mnt/first"), Path("/mnt/second")]
NOBODY = 65534


class OnNfs(InDirectory):
    def setUp(self):
        super().setUp()
        self.store = Path("/mnt/export") / self.folder.name
        self.env["TRAINMETER_STORE"] = self.client(0)[1]
        self.env["TRAINMETER_FLUSH_TIMEOUT"] = "120s"

    def client(self, index):
        return ["--store", str(CLIENTS[index] / self.folder.name)]

    def put(self, path, content):
        path = CLIENTS[1] / self.folder.name / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def remove(self, path):
        (CLIENTS[1] / self.folder.name / path).unlink()


@slow
class WholeSuite(test_store.Suite, OnNfs, Case):
    pass


class Store(OnNfs, Case):
    def test_root_is_squashed_and_a_folder_closed_to_it_is_named(self):
        self.measure(["true"])
        self.assertEqual((self.store / "it/manifest.json").stat().st_uid, NOBODY)
        (self.store / "roots").mkdir()
        stderr = self.trainmeter(
            "collector", "--listen", "127.0.0.1:0", "--store", f"{self.client(0)[1]}/roots", code=1
        ).stderr
        self.assertIn(b"Permission denied", stderr)

    def test_one_client_sees_at_once_what_the_other_has_written(self):
        self.trainmeter("run", "--run-id", "other", "--", "true")
        self.trainmeter("show", "it", *self.client(1), code=1)
        for code, word in [(1, b"failed"), (0, b"succeeded")]:
            self.measure(["sh", "-c", f"exit {code}"], code=code)
            self.assertIn(word, self.trainmeter("show", "it", *self.client(1)).stdout)

    def test_two_mounts_are_one_place_and_a_move_elsewhere_and_back_keeps_all(self):
        result = self.measure(stepping(30))
        self.assertIn(b"same place", self.trainmeter("archive", "--to", self.client(1)[1], "--move", code=1).stderr)
        self.trainmeter("archive", *self.client(1), "--to", "vault", "--move")
        self.assertFalse((self.store / "it").exists())
        self.trainmeter("archive", "--store", "vault", "--to", self.client(0)[1])
        self.trainmeter("verify", *self.client(1))
        self.assertEqual(self.result(), result)


class Replicas(OnNfs, test_delivery.Replicas, Case):
    # Sixteen take the emulator seven minutes.
    nodes = 6

    def test_an_outage_of_the_server_delays_no_job_and_loses_nothing(self):
        _, url = self.collector(*self.client(1))
        job = ["sh", "-c", 'read -r _; "$@"', "sh", *stepping(100)]
        # The shared home is TMPDIR too.
        env = {"TMPDIR": str(CLIENTS[0])}
        agents = [
            self.start(*command, "--run-id", run, "--flush-timeout", "8s", "--", *job, stdin=subprocess.PIPE, env=env)
            for run, command in {"own": [TRAINMETER, "run"], "served": [AGENT, "run", "--collector", url]}.items()
        ]
        for run in ("own", "served"):
            self.wait_for_status("running", run)
        subprocess.run(["nfs-outage", "begin"], check=True)
        try:
            said = [self.finish(agent, input=b"\n").stderr for agent in agents]
        finally:
            subprocess.run(["nfs-outage", "end"], check=True)
        self.assertEqual([b"the records are kept" in stderr for stderr in said], [True, True], said)
        self.trainmeter("ship", "--spool", "/var/tmp")
        wait_for(
            lambda: not time.sleep(1) and not any("/open/" in path for path in self.paths()), "the runs to be closed"
        )
        for result in map(self.result, ("own", "served")):
            self.assertEqual((result["steps"]["observed"], result["completeness"]["complete"]), (100, True))
        self.trainmeter("verify")


class Yama(Case):
    """This kernel has Yama, which many distributions turn on, and the one that runs the other tests may lack."""

    def hang(self, scope):
        Path("/proc/sys/kernel/yama/ptrace_scope").write_text(scope)
        flags = ["--hang-after", "15s", "--on-hang", "terminate", "--flush-timeout", "120s"]
        return test_ranks.as_nobody(self, *flags, "--", *test_ranks.SYSTEM_STUCK)

    def test_stacks_are_read_where_only_an_ancestor_may(self):
        self.assertIn("wait_for_the_lock", self.hang("1"))

    def test_where_nobody_may_the_setting_is_named(self):
        self.assertIn("set kernel.yama.ptrace_scope to 1", self.hang("2"))


if __name__ == "__main__":
    tests = chosen(unittest.defaultTestLoader.loadTestsFromModule(sys.modules[__name__]))
    sys.exit(not unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests)).wasSuccessful())
