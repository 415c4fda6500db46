"""Lost records stay visible until somebody accepts the loss, and nothing deletes more than was meant."""

import json
import os

import minio
from backends import InBucket, InDirectory
from harness import TRAINMETER, Case, stepping, wait_for
from proxy import Proxy

# It takes its steps once the file `go` is there.
WAITING = ["sh", "-c", 'until [ -e go ]; do sleep 0.05; done; exec "$@"', "sh"]


class Suite:
    def segments(self):
        return {path: self.stored(path) for path in self.paths() if path.endswith(".pb.zst")}

    def start_next_attempt(self, *flags):
        (self.folder / "go").unlink(missing_ok=True)
        attempts = len(self.result()["attempts"])
        job = self.start(TRAINMETER, "run", "--run-id", "it", *flags, "--", *WAITING, *stepping(10, first=11))
        wait_for(lambda: len(self.result()["attempts"]) > attempts, "the next attempt")
        return job

    def lose_while_going(self, lost):
        job = self.start_next_attempt()
        for path in lost:
            self.remove(path)
        return job

    def assert_loss_is_seen(self, job):
        (self.folder / "go").touch()
        self.finish(job)
        wait_for(lambda: "it/manifest.json" in self.paths(), "the run's files")
        self.assertFalse(self.result()["completeness"]["complete"])
        self.assertIn(b"has lost some of its files", self.trainmeter("verify", code=1).stdout)
        self.assertIn(b"--force", self.trainmeter("rebuild", "it", code=1).stderr)

    def lose_first_attempt(self, damage):
        """Returns the segments that it has damaged, as they were."""
        self.measure(stepping(10))
        first = self.segments()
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

    def test_an_attempt_that_is_lost_during_the_next_is_missed_until_it_is_restored(self):
        self.measure(stepping(10))
        first = self.segments()
        self.assert_loss_is_seen(self.lose_while_going(first))
        self.assert_whole_once_restored(first)

    def test_a_run_that_loses_all_its_segments_while_it_goes_on_fails_verify(self):
        self.measure(stepping(10))
        job = self.start_next_attempt()
        self.remove_all("it/records/", "it/recovery/")
        self.assert_loss_is_seen(job)

    def test_a_worker_misses_what_it_has_read_though_the_result_is_lost_too(self):
        self.measure(stepping(10))
        self.assert_loss_is_seen(self.lose_while_going([*self.segments(), "it/result/result.json"]))

    def test_an_attached_file_that_is_lost_during_the_next_attempt_is_missed(self):
        self.measure(stepping(10))
        first = self.segments()
        self.trainmeter("attach", "it", "-", input=b'{"score": 1}')
        self.assert_loss_is_seen(self.lose_while_going(self.segments().keys() - first.keys()))
        self.trainmeter("rebuild", "it", "--force")
        self.trainmeter("verify")

    def test_a_loss_while_the_collector_is_down_is_seen_by_the_next(self):
        collector, url = self.collector()
        self.measure(stepping(10), "--collector", url)
        first, job = self.segments(), self.start_next_attempt("--collector", url)
        collector.kill()
        collector.wait()
        for path in first:
            self.remove(path)
        self.collector(port=int(url.rpartition(":")[2]))
        self.assert_loss_is_seen(job)

    def remove_all(self, *starts):
        for path in [path for path in self.paths() if path.startswith(starts)]:
            self.remove(path)

    def test_a_second_loss_of_the_same_size_is_not_accepted_with_the_first(self):
        self.measure(["true"])
        for _ in range(2):
            self.remove_all(*self.segments(), "it/manifest.json")
            self.measure(["true"])
            self.trainmeter("verify", code=1)
            self.trainmeter("rebuild", "it", "--force")
            self.trainmeter("verify")

    def test_a_loss_outlives_its_note(self):
        self.lose_first_attempt(lambda path, _: self.remove(path))
        self.measure(["true"])
        self.remove_all("it/records/lost/")
        self.assertIn(b"--force", self.trainmeter("rebuild", "it", code=1).stderr)
        self.assertFalse(self.measure(["true"])["completeness"]["complete"])
        self.trainmeter("verify", code=1)
        self.trainmeter("rebuild", "it", "--force")
        self.trainmeter("verify")

    def test_files_stay_ours_when_their_claims_are_lost(self):
        self.measure(stepping(10))
        files = {path for path in self.paths() if not path.startswith("it/records/")}
        for repair in (lambda: self.trainmeter("rebuild", "it"), lambda: self.measure(stepping(10, 0.1, first=11))):
            self.remove_all("it/records/claims/")
            repair()
            self.trainmeter("verify")
            self.assertEqual({path for path in self.paths() if not path.startswith("it/records/")}, files)
        self.remove_all("it/records/claims/")
        self.trainmeter("delete", "it")
        self.assertEqual([path for path in self.paths() if path.startswith("it/")], [])

    def test_force_keeps_the_files_of_a_run_that_has_lost_every_record(self):
        result = self.measure(stepping(10))
        self.remove_all("it/records/")
        self.assertIn(b"--force", self.trainmeter("rebuild", "it", code=1).stderr)
        self.trainmeter("verify", code=1)
        self.trainmeter("rebuild", "it", "--force")
        self.trainmeter("verify")
        self.trainmeter("archive", "--to", "vault", "--move")
        self.trainmeter("verify", "--store", "vault")
        self.assertEqual(self.listed("--store", "vault"), [result])

    def test_a_run_that_was_going_when_it_lost_every_record_does_not_go_on_for_ever(self):
        collector, url = self.collector()
        self.measure(["true"], "--collector", url)
        job = self.start_next_attempt("--collector", url, "--flush-timeout", "1s")
        collector.kill()
        collector.wait()
        (self.folder / "go").touch()
        self.finish(job)
        self.remove_all(*self.segments())
        wait_for(lambda: self.listed("--lease", "2s")[0]["status"] == "lost", "the lease to end")
        self.trainmeter("verify", "--lease", "2s", code=1)
        self.trainmeter("delete", "it", "--lease", "2s")
        self.assertEqual(self.listed(), [])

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
    def test_an_attempt_that_is_deleted_during_the_next_is_no_loss(self):
        self.measure(stepping(10))
        way = Proxy(minio.endpoint())
        self.addCleanup(way.close)
        way.stalls_at = b".pb.zst</Key></Object>"
        way.set_fault("stall")
        delete = self.start(TRAINMETER, "delete", "it", env=self.variables(way.url))
        wait_for(lambda: way.stalled, "the first deletion")
        job = self.start_next_attempt()
        way.set_fault(None)
        self.assertIn(b"while it was being deleted", self.finish(delete, code=1).stderr)
        (self.folder / "go").touch()
        self.finish(job)
        self.trainmeter("verify")
        self.assertEqual((self.result()["steps"]["observed"], self.result()["completeness"]["complete"]), (10, True))
        self.assert_loss_is_seen(self.lose_while_going(self.segments()))
