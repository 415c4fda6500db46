"""Lost records stay visible until somebody accepts the loss, and nothing deletes more than was meant."""

import json
import os

import minio
from backends import InBucket, InDirectory
from harness import TRAINMETER, Case, stepping


class Suite:
    def lose_first_attempt(self, damage):
        """Returns the segments that it has damaged, as they were."""
        self.measure(stepping(10))
        first = {path: self.stored(path) for path in self.paths() if path.endswith(".pb.zst")}
        self.measure(stepping(10, first=11))
        for path, content in first.items():
            damage(path, content)
        (self.folder / "score.json").write_text('{"score": 1}')
        return first

    def assert_whole_once_restored(self, first):
        for path, content in first.items():
            self.put(path, content)
        self.trainmeter("rebuild", "it")
        self.trainmeter("verify")
        self.assertEqual((self.result()["steps"]["observed"], self.result()["completeness"]["complete"]), (20, True))

    def test_attach_and_rebuild_refuse_and_leave_the_files_as_they_were(self):
        self.lose_first_attempt(lambda path, _: self.remove(path))
        for command in (["attach", "it", "score.json"], ["rebuild", "it"]):
            self.assertIn(b"--force", self.trainmeter(*command, code=1).stderr)
            self.assertIn(b"is missing", self.trainmeter("verify", code=1).stdout)
        self.assertEqual(self.result()["steps"]["observed"], 20)

    def test_a_later_attempt_does_not_hide_a_loss_and_force_accepts_it(self):
        self.lose_first_attempt(lambda path, _: self.remove(path))
        self.assertFalse(self.measure(["true"])["completeness"]["complete"])
        self.trainmeter("archive", "--to", "vault")
        for command in (["verify"], ["verify", "--store", "vault"], ["rebuild", "it"]):
            self.trainmeter(*command, code=1)
        result = json.loads(self.trainmeter("rebuild", "it", "--force", "--json").stdout)
        self.assertIn("is missing", result["completeness"]["gaps"][-1]["reason"])
        self.trainmeter("verify")
        self.trainmeter("attach", "it", "score.json")
        self.assertFalse(self.result()["completeness"]["complete"])

    def test_a_loss_is_seen_when_the_manifest_is_lost_too(self):
        first = self.lose_first_attempt(lambda path, _: self.remove(path))
        self.remove("it/manifest.json")
        self.assertEqual(json.loads(self.trainmeter("show", "it", "--json").stdout)["steps"]["observed"], 20)
        for command in (["attach", "it", "score.json"], ["rebuild", "it"], ["archive", "--to", "vault", "--move"]):
            self.assertIn(b"has lost some of its files", self.trainmeter(*command, code=1).stderr)
            self.trainmeter("verify", code=1)
        self.assert_whole_once_restored(first)

    def test_a_later_attempt_does_not_hide_a_loss_that_took_the_manifest(self):
        self.lose_first_attempt(lambda path, _: self.remove(path))
        self.remove("it/manifest.json")
        self.assertFalse(self.measure(stepping(200, step_s=0, first=21))["completeness"]["complete"])
        self.trainmeter("archive", "--to", "vault")
        for store in ([], ["--store", "vault"]):
            self.assertIn(b"has lost some of its files", self.trainmeter("verify", *store, code=1).stdout)
        self.trainmeter("rebuild", "it", "--force")
        self.trainmeter("verify")
        self.assertFalse(self.result()["completeness"]["complete"])

    def test_a_manifest_that_is_lost_alone_is_no_loss(self):
        self.measure(["sh", "-c", "for s in 1 2 3 4 5 6 2 3 4 5 6 7; do echo step $s loss 1; sleep 0.02; done"])
        self.remove("it/manifest.json")
        self.assertTrue(self.measure(stepping(30))["completeness"]["complete"])
        self.trainmeter("verify")

    def test_an_altered_segment_counts_as_lost_until_it_is_restored(self):
        first = self.lose_first_attempt(lambda path, content: self.put(path, content[:-1] + bytes([content[-1] ^ 1])))
        self.measure(["true"])
        self.assertIn(b"is altered", self.trainmeter("verify", code=1).stdout)
        self.assert_whole_once_restored(first)

    def test_an_archive_keeps_its_sound_copy_of_what_is_damaged_here(self):
        self.measure(stepping(10))
        self.trainmeter("archive", "--to", "vault")
        segment = max(path for path in self.paths() if path.endswith(".pb.zst"))
        self.put(segment, self.stored(segment)[:40])
        self.trainmeter("rebuild", "it", "--force")
        self.trainmeter("archive", "--to", "vault", "--move")
        (archived,) = self.listed("--store", "vault")
        self.assertEqual((archived["steps"]["observed"], archived["completeness"]["complete"]), (10, True))

    def test_archiving_again_hides_no_loss_in_the_archive(self):
        self.measure(["true"])
        self.trainmeter("archive", "--to", "vault")
        self.trainmeter("attach", "it", "-", "--store", "vault", input=b"{}")
        max(self.folder.glob("vault/it/records/*.zst")).unlink()
        self.assertIn(b"is missing", self.trainmeter("archive", "--to", "vault", code=1).stderr)
        self.trainmeter("verify", "--store", "vault", code=1)


class OnDirectory(Suite, InDirectory, Case):
    def test_an_age_in_m_is_refused_where_it_deletes(self):
        self.measure(["true"])
        for age in ("0m", "1 m", "1y6m"):
            for command in (["prune", "--yes"], ["archive", "--to", "vault", "--move"]):
                self.assertIn(b"1min or 1month", self.trainmeter(*command, "--older-than", age, code=2).stderr)
        self.trainmeter("archive", "--to", "vault", "--older-than", "0m")
        self.trainmeter("prune", "--yes", "--older-than", "1month")
        self.only_run()
        self.trainmeter("prune", "--yes", "--older-than", "0min")
        self.assertEqual(self.listed(), [])

    def test_a_run_that_goes_on_while_prune_asks_is_kept(self):
        self.measure(["false"], code=1)
        keyboard, terminal = os.openpty()
        self.addCleanup(os.close, keyboard)
        prune = self.start(TRAINMETER, "prune", "--older-than", "0s", "--status", "failed", stdin=terminal)
        os.close(terminal)
        prune.stdout.readline()
        self.measure(["true"])
        os.write(keyboard, b"y\n")
        self.assertIn(b"new records since it was chosen", self.finish(prune, code=1).stderr)
        self.assertEqual(len(self.only_run()["attempts"]), 2)


@minio.s3
class OnS3(Suite, InBucket, Case):
    pass
