"""Several users of one machine: a team's store, a private one, and the ports on loopback."""

import os
import shutil
import stat

from harness import TRAINMETER, Case, free_port, users

TEAM = 4200
REPORTS = """for s in 1 2 3 4 5 6; do echo "{\\"step\\": $s, \\"time\\": 170000000$s}"; done >> $TRAINMETER_EVENTS"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@users
class Users(Case):
    def setUp(self):
        super().setUp()
        for folder in (self.folder, self.folder / "tmp"):
            folder.chmod(0o1777)
        # The build's folder may be closed to others.
        self.program = shutil.copy(TRAINMETER, self.folder / "trainmeter")

    def as_user(self, user, *command, **options):
        return self.call("setpriv", f"--reuid={user}", f"--regid={user}", f"--groups={TEAM}", *command, **options)

    def test_everybody_in_a_team_stores_reads_and_deletes_whatever_the_umask(self):
        (self.folder / "score.json").write_text("{}")
        for bits in (0o2770, 0o770):
            self.store.mkdir()
            os.chown(self.store, 0, TEAM)
            self.store.chmod(bits)
            for user in (4201, 4202):
                self.as_user(user, self.program, "run", "--require-stored", "--name", "n", "--", "true", umask=0o077)
            first, _ = [run["id"] for run in self.listed()]
            self.assertEqual(self.stored("report.csv").count(b"succeeded"), 2)
            for command in (["verify"], ["attach", first, "score.json"], ["delete", first]):
                self.as_user(4202, self.program, *command, umask=0o077)
            self.assertEqual([path for path in self.store.rglob("*") if mode(path) & 0o007], [])
            shutil.rmtree(self.store)

    def test_in_a_folder_like_tmp_each_user_stores_and_keeps_their_own(self):
        self.store.mkdir()
        self.store.chmod(0o1777)
        for user in (4201, 4202):
            self.as_user(user, self.program, "run", "--require-stored", "--run-id", f"of-{user}", "--", "true")
        self.assertEqual(self.stored("report.csv").count(b"succeeded"), 2)
        self.as_user(4202, self.program, "delete", "of-4201", code=1)

    def readable_by(self, user, store):
        """All that the user can read in a store, unpacked."""
        script = """find "$0" -type f -exec zstd -dcf {} ';'; true"""
        return self.as_user(user, "sh", "-c", script, store).stdout

    def private_job(self, label="private-x"):
        return ["run", "--require-stored", "--name", "n", "--label", f"{label}={label}", "--", "sh", "-c", REPORTS]

    def test_in_a_folder_like_tmp_no_file_tells_of_a_private_run(self):
        self.store.mkdir()
        self.store.chmod(0o1777)
        self.as_user(4202, self.program, *self.private_job("open-x"))
        self.as_user(4201, self.program, *self.private_job(), umask=0o077)
        # Its message waits in the store, since nobody listens there.
        webhook = ["--webhook", f"http://127.0.0.1:{free_port()}"]
        crash = ["sh", "-c", "echo 'Traceback (most recent call last):\nKeyError: private-x'; exit 1"]
        self.as_user(4201, self.program, "run", *webhook, "--", *crash, umask=0o077, code=1)
        self.assertIn(b"private-x", self.readable_by(4201, self.store / ".trainmeter/outbox"))
        self.assertIn(b"private-x", self.as_user(4201, self.program, "list", "--json").stdout)
        self.assertNotIn(b"private-x", self.readable_by(4202, self.store))
        self.assertIn(b"open-x", self.stored("report.csv"))

        self.as_user(4201, self.program, "prune", "--yes", "--older-than=0s", "--label=private-x=private-x")
        self.assertIn(b"private-x", self.readable_by(4201, self.store / ".trainmeter/history"))
        self.assertNotIn(b"private-x", self.readable_by(4202, self.store))
        for path in self.store.glob("[!.]*/"):
            if not mode(path) & 0o007:
                shutil.rmtree(path)
        self.as_user(4202, self.program, *self.private_job("open-x"))
        self.assertIn(b"a pruned run may be", self.as_user(4202, self.program, "gate", "n", code=3).stdout)

    def test_an_archive_tells_nobody_else_of_a_private_stores_run(self):
        self.store.mkdir(0o700)
        self.trainmeter(*self.private_job())
        for bits, is_listed in [(0o755, True), (0o2775, False), (0o777, False)]:
            vault = self.folder / f"vault-{bits:o}"
            vault.mkdir()
            os.chown(vault, 0, TEAM)
            vault.chmod(bits)
            self.trainmeter("archive", "--to", vault)
            self.trainmeter("run", "--store", vault, "--label", "open-x=1", "--", "true")
            seen = self.readable_by(4201, vault)
            self.assertEqual((b"private-x" in seen, b"open-x" in seen), (False, True), oct(bits))
            self.assertEqual(b"private-x" in (vault / "report.csv").read_bytes(), is_listed)
            self.assertEqual(len(self.listed("--store", vault)), 2)

    def test_a_run_that_is_closed_later_leaves_the_common_files_and_root_locks_no_owner_out(self):
        self.store.mkdir()
        os.chown(self.store, 4201, 4201)
        self.as_user(4201, self.program, *self.private_job())
        self.assertIn(b"private-x", self.readable_by(4202, self.store / ".trainmeter"))
        (self.store / self.only_run()["id"]).chmod(0o700)
        self.trainmeter("run", "--", "true")
        self.assertNotIn(b"private-x", self.readable_by(4202, self.store))
        self.assertIn(b"private-x", self.readable_by(4201, self.store / "report.csv"))

    def test_a_private_run_of_roots_neither_shows_to_a_stores_owner_nor_locks_them_out(self):
        self.store.mkdir()
        os.chown(self.store, 4201, 4201)
        self.trainmeter(*self.private_job(), umask=0o077)
        self.assertNotIn(b"private-x", self.readable_by(4201, self.store))
        self.as_user(4201, self.program, *self.private_job("open-x"))
        self.assertIn(b"open-x", self.stored("report.csv"))

    def test_a_large_report_takes_no_row_of_a_private_run(self):
        self.store.mkdir()
        self.store.chmod(0o1777)
        padding = [f"--label=pad{number}={'x' * 4000}" for number in range(20)]
        for _ in range(2):
            self.as_user(4202, self.program, "run", *padding, "--", "true")
        self.assertGreater(len(self.stored("report.csv")), 128 << 10)
        self.as_user(4201, self.program, *self.private_job(), umask=0o077)
        self.as_user(4201, self.program, *self.private_job("open-x"))
        self.assertNotIn(b"private-x", self.readable_by(4202, self.store))
        self.assertIn(b"open-x", self.stored("report.csv"))

    def test_with_no_tokens_only_the_starting_user_is_let_in(self):
        self.measure(["echo", "private"])
        collector, url = self.collector("--http", "127.0.0.1:0")
        port = free_port()
        serve = self.start(TRAINMETER, "serve", "--listen", f"127.0.0.1:{port}")
        self.assertIn(b"serving", serve.stderr.readline())
        for server in (self.http_url(collector), f"http://127.0.0.1:{port}"):
            self.trainmeter("show", "it", "--server", server)
            refused = self.as_user(4201, self.program, "show", "it", "--server", server, code=1)
            self.assertIn(b"only the user who started it", refused.stderr)
        refused = self.as_user(4201, self.program, "run", "--collector", url, "--flush-timeout=4s", "--", "true")
        self.assertIn(b"only the user who started it", refused.stderr)
        self.only_run()
        _, url = self.collector("--insecure")
        self.as_user(4201, self.program, "run", "--collector", url, "--require-stored", "--", "true")

    def test_a_job_that_drops_root_still_reports(self):
        script = """echo '{"step": 1}' >> "$TRAINMETER_EVENTS" """
        job = ["setpriv", "--reuid=4201", "--regid=4201", "--clear-groups", "sh", "-c", script]
        self.assertEqual(self.measure(job)["steps"]["observed"], 1)
        (self.folder / "srun").write_text('#!/bin/sh\nexec "$@"\n')
        (self.folder / "srun").chmod(0o755)
        self.trainmeter("run", "--run-id", "launched", "--", "./srun", *job)
        self.assertEqual(self.result("launched")["steps"]["observed"], 1)

    def test_no_other_user_can_report_for_roots_launcher(self):
        (self.folder / "tmp").chmod(0o1777)
        forge = """for name in $(find tmp/ -name "*.jsonl"); do echo '{"step": 99}' >> $name; done; true"""
        other = "setpriv --reuid=4201 --regid=4201 --clear-groups sh forge"
        report = """echo '{"step": %d}' >> "$TRAINMETER_EVENTS" """
        (self.folder / "forge").write_text(forge)
        (self.folder / "srun").write_text(f"#!/bin/sh\n{other}\n{report % 1}\n{other}\nsleep 0.2\n{report % 2}\n")
        (self.folder / "srun").chmod(0o755)
        ran = self.trainmeter("run", "--run-id", "it", "--", "./srun")
        self.assertIn(b"Permission denied", ran.stderr)
        self.assertEqual((self.result("it")["steps"]["observed"], self.result("it")["steps"]["last"]), (2, 2))
        self.assertEqual(list((self.folder / "tmp").rglob("*.jsonl")), [])


class Modes(Case):
    def test_a_link_in_a_shared_store_does_not_get_its_target_shared(self):
        (self.store / ".trainmeter").mkdir(parents=True)
        self.store.chmod(0o777)
        (self.folder / "diary").touch(0o644)
        (self.store / ".trainmeter/history").symlink_to(self.folder / "diary")
        self.measure(["true"])
        self.assertEqual(mode(self.folder / "diary"), 0o644)

    def test_an_archive_is_open_to_no_more_people_than_its_source(self):
        self.measure(["true"])
        for name, bits in [("notes", 0o600), ("launch.sh", 0o750)]:
            (self.store / "it" / name).touch(bits)
        self.store.chmod(0o700)
        (self.folder / "open").mkdir(0o755)
        for vault in ("new", "open"):
            self.trainmeter("archive", "--to", vault, umask=0o022)
            modes = [mode(self.folder / vault / "it" / name) for name in ("", "notes", "launch.sh")]
            self.assertEqual(modes, [0o700, 0o600, 0o750])
        self.assertEqual(mode(self.folder / "new"), 0o700)
