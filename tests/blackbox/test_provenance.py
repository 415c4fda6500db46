"""Where a run came from."""

import getpass
import json
import shutil

from harness import Case, stepping, tier


@tier("git", shutil.which("git"), "git")
class Provenance(Case):
    def git(self, *words):
        return (
            self.call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words).stdout.decode().strip()
        )

    def commit(self, version):
        for old in self.folder.glob("site/torch-*"):
            old.rmdir()
        (self.folder / f"site/torch-{version}.dist-info").mkdir(parents=True)
        (self.folder / "model").write_text(version)
        self.git("add", "model")
        self.git("commit", "-m", version)
        return self.git("rev-parse", "HEAD")

    def nightly(self, *flags, **env):
        self.trainmeter("run", "--name=n", *flags, "--", *stepping(50), env={"PYTHONPATH": "site", **env})
        return self.listed("--last=1")[0]["provenance"]

    def test_it_is_recorded_searched_and_compared(self):
        self.git("init")
        first = self.commit("2.9.1")
        expected = {"user": getpass.getuser(), "git_commit": first, "git_dirty": False, "versions": {"torch": "2.9.1"}}
        self.assertEqual(self.nightly("--label=lr=1", TRAINMETER_NODE="a"), expected)
        second = self.commit("2.10.0")
        (self.folder / "model").write_text("changed")
        self.assertEqual(self.nightly("--label=lr=2", SLURMD_NODENAME="b", SLURM_JOB_ID="77")["git_dirty"], True)
        for term in (f"commit={second[:7]}", "dirty=true", "torch>2.9", "job=77", "node=b"):
            self.assertEqual([run["labels"] for run in self.listed(term)], [{"lr": "2"}], term)
        changes = {"label lr": "12", "node names": "ab", "git commit": [first, second], "git tree": ["clean", "dirty"]}
        for command in (["compare", "lr=1", "lr=2"], ["gate", "n"]):
            differences = json.loads(self.trainmeter(*command, "--json").stdout)["differences"]
            found = {one["what"]: one["baseline"] + one["candidate"] for one in differences}
            self.assertEqual(found, {key: list(pair) for key, pair in changes.items()} | {"torch": ["2.9.1", "2.10.0"]})

    def test_nothing_that_the_checkout_names_is_run_and_nothing_in_it_is_changed(self):
        self.git("init")
        self.commit("1")
        (self.folder / ".gitattributes").write_text("model filter=own")
        for key in ("core.fsmonitor", "filter.own.clean", "filter.own.process"):
            self.git("config", key, "touch ran;")
        self.git("config", "filter.own.required", "true")
        # Git must then read the file again.
        (self.folder / "model").write_text("1")
        index = (self.folder / ".git/index").read_bytes()
        self.assertEqual(self.nightly()["git_dirty"], False)
        self.assertEqual([(self.folder / "ran").exists(), (self.folder / ".git/index").read_bytes()], [False, index])

    def test_a_git_that_hangs_costs_only_the_commit(self):
        (self.folder / ".git").mkdir()
        (self.folder / "git").write_text("#!/bin/sh\necho $$ > pid; exec sleep 1000")
        (self.folder / "git").chmod(0o755)
        self.assertNotIn("git_commit", self.nightly(PATH=f"{self.folder}:{self.env['PATH']}"))
        self.call("test", "!", "-e", f"/proc/{(self.folder / 'pid').read_text().strip()}")
