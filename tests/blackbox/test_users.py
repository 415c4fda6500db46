"""Several users of one machine: a team's store, a private one, and the ports on loopback."""

import os
import shutil
import stat

from harness import TRAINMETER, Case, free_port, users

TEAM = 4200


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
