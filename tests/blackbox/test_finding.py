"""Finding a run among many, reading it, and putting it right: filters, names, `logs`, `edit` and `trainmeter.toml`."""

import csv
import json
import subprocess
import urllib.error
import urllib.parse

from harness import TRAINMETER, Case, get, python, rate, stepping, wait_for
from standin import gpus


class Filters(Case):
    def test_flags_selections_and_routes_choose_alike(self):
        for name, node, loss, env in [("a", "n1", 3, gpus()), ("b", "n12", 1, {}), ("c", "n2", "nan", {})]:
            job = stepping(10, loss=loss, samples=ord(name))
            self.trainmeter(
                "run", "--run-id", name, f"--label=bs={ord(name) + 2}", "--", *job, env={**env, "TRAINMETER_NODE": node}
            )
        collector, _ = self.collector("--http", "127.0.0.1:0")

        def ids(*words):
            return "".join(run["id"] for run in json.loads(self.trainmeter("list", "--json", *words).stdout))

        def routed(**query):
            return "".join(
                run["id"]
                for run in json.loads(get(f"{self.http_url(collector)}/api/v1/runs?{urllib.parse.urlencode(query)}"))
            )

        cases = {"node=n1": "a", "gpu=h100": "a", "gpu=h10": "", "finding=nan_loss": "c", "last=2": "bc"}
        for term, expected in (cases | {"since=1h": "abc", "since=2999-01-01": ""}).items():
            key, value = term.split("=")
            self.assertEqual(
                [ids(term), ids(f"--{term}"), routed(**{key: value}), routed(q=term)], 4 * [expected], term
            )
        for term, expected in {"loss<2": "b", "bs>=100,throughput<9850": "b", "node=n1,node=n2": "ac"}.items():
            self.assertEqual([ids(term), ids("--where", term), routed(where=term)], 3 * [expected], term)
        self.assertEqual(
            [ids("--sort", "-bs"), routed(sort="-bs"), ids("--sort=loss", "--where=loss>0")], ["cba", "cba", "ba"]
        )
        for term in (
            "nmae=a",
            "finding=slow",
            "status=good",
            "los<2",
            "loss<low",
            "since=7",
            "findings!=xdi",
            "bs==99",
            "last=1,last=2",
        ):
            for command in (["list"], ["table"], ["accept"], ["compare", "a"], ["archive", "--to=vault", "--where"]):
                self.assertIn(b"error", self.trainmeter(*command, term, code={1, 2}).stderr)
            self.assertRaisesRegex(urllib.error.HTTPError, "400", routed, where=term)
        self.assertRaisesRegex(urllib.error.HTTPError, "400", routed, nmae="a")

        self.assertRegex(self.trainmeter("list").stdout.decode(), r"\nb .* n12 .* bs=100\n")
        self.assertEqual(
            self.trainmeter("list", "b", "--columns=id,bs,loss", "--csv").stdout, b"id,bs,loss\nb,100,1.0\n"
        )
        row = next(csv.DictReader(self.trainmeter("list", "--csv").stdout.decode().splitlines()))
        self.assertEqual((row["nodes"], row["label.bs"], row["gpus"]), ("n1", "99", "2"))


class Names(Case):
    def test_last_a_part_and_a_folder_stand_for_an_id(self):
        for flags in (["--run-id=run-10"], ["--name=bert"], ["--name=bert"]):
            summary = self.trainmeter("run", *flags, "--", *stepping(10)).stderr.decode()
        folder = summary.split()[-1]
        whole = folder.split("/")[-1]
        for name in ("last", whole[-6:], folder, f"{self.store / whole}/", f"{folder}/result/result.json"):
            for command in ("show", "watch", "rebuild", "verify", "report"):
                self.assertIn(whole.encode(), self.trainmeter(command, name, "--json").stdout)
            self.assertEqual(
                json.loads(self.trainmeter("compare", "n-10", name, "--json").stdout)["candidate"], [whole]
            )
        self.assertIn(b"bert is part of 2 ids", self.trainmeter("show", "bert", code=1).stderr)
        self.assertIn(b"no run run-1", self.trainmeter("show", "run-1", code=1).stderr)
        for name in ("n-10", "last"):
            self.assertIn(
                b"nothing was deleted", self.trainmeter("archive", name, "--to=vault", "--move", code=1).stderr
            )
            self.assertIn(b"nothing was deleted", self.trainmeter("delete", name, code=1).stderr)
        self.trainmeter("delete", "n-10", "--yes", code=1)
        self.trainmeter("delete", whole[-4:])
        self.trainmeter("delete", "last", "--yes")
        self.assertEqual(self.only_run()["id"], "run-10")

    def test_a_downloaded_run_opens_with_no_store(self):
        self.measure(
            stepping(10, zeta=1, eval_loss=2, loss=3, accuracy=4), "--label=a=1", env={"TRAINMETER_NODE": "n7"}
        )
        for folder in ("it", "copy"):
            self.trainmeter("download", "it", folder)
        self.store.rename(self.folder / "gone")
        before = sorted(self.folder.rglob("*"))
        for name in ("it", "copy", "./copy/"):
            shown = self.trainmeter("show", name).stdout.decode()
            self.assertRegex(
                shown, r"(?s)metrics +loss 3.000, eval_loss.*host .*memory.*a=1.*command +\S*python.*nodes +n7"
            )
        self.trainmeter("compare", "it", "./copy")
        self.assertEqual(sorted(self.folder.rglob("*")), before)
        self.trainmeter("compare", "it", "./copy", "--store", "gone")


class Logs(Case):
    def logs(self, *flags, **options):
        return self.trainmeter("logs", "it", *flags, **options).stdout.decode()

    def test_a_member_a_rank_and_an_attempt(self):
        for rank, text in [(0, r"\033[31mzero\033[0m\033]0;title\007\n"), (1, r"one\n"), (1, r"again\n")]:
            self.measure(["printf", text], f"--rank={rank}", "--agents=2")
        self.assertEqual([self.logs("--member=worker-0"), self.logs("--rank=1", "--attempt=2")], ["zero\n", "again\n"])
        self.assertRegex(self.logs(), r"(?s)worker-0, attempt 1.*zero.*worker-1, attempt 1.*one.*attempt 2.*again")
        self.assertIn(b"worker-1 attempt 2", self.trainmeter("logs", "it", "--rank=5", code=1).stderr)
        self.trainmeter("run", "--run-id=mixed", "--", "printf", r"[default0]:a\n[default1]:b\n[rank1]: c\nplain\n")
        self.assertEqual(self.trainmeter("logs", "mixed", "--rank=1").stdout.split(), [b"b", b"c"])
        self.assertEqual(self.trainmeter("logs", "mixed", "--rank=0").stdout.split(), [b"a"])
        self.assertIn(b"--tee 3", self.trainmeter("logs", "mixed", "--rank=2", code=1).stderr)
        self.trainmeter("run", "--run-id=mute", "--no-output", "--", "echo", "x")
        self.assertIn(b"--no-output", self.trainmeter("logs", "mute", code=1).stderr)

    def test_it_follows_a_run_behind_a_collector_to_its_end(self):
        collector, url = self.collector("--http", "127.0.0.1:0", "--lease=8s")
        job = python(r"import os; os.write(1, b'first\n\xc3'); input(); os.write(1, b'\xa9 last\n')")
        run = self.start(TRAINMETER, "run", "--run-id=it", "--collector", url, "--", *job, stdin=subprocess.PIPE)
        wait_for(lambda: "first" in self.logs(code={0, 1}), "the first line")
        logs = self.start(TRAINMETER, "logs", "last", "--follow", "--server", self.http_url(collector), bufsize=0)
        self.assertEqual(logs.stdout.readline(), b"first\n")
        self.finish(run, input=b"\n")
        self.assertEqual(self.finish(logs).stdout.decode(), "é last\n")


class Edits(Case):
    def test_an_edit_outlives_rebuild_and_archive(self):
        self.measure(stepping(150, 0.02), "--label=a=1,b=2", "--interval=100ms", env=gpus("gpus=1"))
        self.trainmeter("edit", "last", "--name=bert", "--label=a=9", "--note=first", "--tokens-per-step=100")
        self.trainmeter(
            "edit", "it", "--remove-label=b", "--note=token=hf_" + 34 * "x", "--parameters=1e9", "--precision=tf32"
        )
        edited = self.result()
        self.assertEqual((edited["name"], edited["labels"], edited["metrics"]), ("bert", {"a": "9"}, {}))
        self.assertNotIn("xxx", edited["note"])
        self.assert_near(rate(edited, "tokens/s")["steady"], 5000, 0.001)
        self.assert_near(edited["efficiency"]["mfu"], 5000 * 6e9 / 494.5e12, 0.001)
        self.assertIn("bert", self.stored("report.csv").decode())
        for command in (["verify"], ["rebuild", "it"], ["archive", "--to=vault"], ["verify", "--store=vault"]):
            self.trainmeter(*command)
        self.assertEqual([self.listed("name=bert"), self.listed("--store=vault")], 2 * [[edited]])
        self.trainmeter("edit", "it", code=2)
        self.assertIn(b"no label `b`", self.trainmeter("edit", "it", "--remove-label=b", code=1).stderr)

    def test_an_excluded_run_is_no_baseline(self):
        for name, samples in [("lucky", 20), ("old", 10), ("new", 10)]:
            self.trainmeter("run", "--name=n", "--run-id", name, "--", *stepping(10, 0.1 / samples))
        for flag, code, baseline in [("--exclude", 0, ["old"]), ("--include", {3, 4}, ["lucky", "old"])]:
            self.trainmeter("edit", "lucky", flag)
            self.trainmeter("gate", "n", code=code)
            compared = self.trainmeter("compare", "name=n", "last", "--json", code=code)
            self.assertEqual(json.loads(compared.stdout)["baseline"], baseline)

    def test_the_gate_keeps_to_one_model_of_gpu(self):
        for step_s, settings in [(0.01, ""), (0.01, ""), (0.02, "other=0")]:
            self.trainmeter("run", "--name=n", "--", *stepping(10, step_s), env=gpus(f"gpus=1 {settings}"))
        self.trainmeter("gate", "n", "--gpu=H100")
        self.trainmeter("gate", "n", code={3, 4})

    def test_steps_of_unlike_batches_are_not_compared(self):
        for size in (32, 64):
            self.trainmeter("run", "--name=n", f"--label=bs={size}", "--", *stepping(10, size / 3200))
        self.assertIn(b"may differ in size", self.trainmeter("compare", "bs=32", "bs=64", code=3).stdout)


class TeamSettings(Case):
    def test_flags_add_to_the_variable_which_adds_to_the_project_and_the_home(self):
        project = self.folder / "project"
        (project / "src").mkdir(parents=True)
        (self.folder / "trainmeter.toml").write_text('store = "mine"\n[labels]\na = "home"\nb = "home"\n')
        (project / "trainmeter.toml").write_text('store = "ours"\r\nlabels = {b = "project", c = 1}\r\n', "utf-16")

        def inside(*words, **options):
            return self.call("sh", "-c", 'cd project/src && exec "$@"', "sh", TRAINMETER, *words, **options)

        inside("run", "--label=d=flag", "--", TRAINMETER, "run", "--", "true", env={"TRAINMETER_LABEL": "c=env,d=env"})
        (run,) = json.loads(inside("list", "--json").stdout)
        self.assertEqual(run["labels"], {"a": "home", "b": "project", "c": "env", "d": "flag"})
        inside("run", "--", "true", env={"TRAINMETER_STORE": str(self.store)})
        self.trainmeter("run", "--", "true")
        self.assertEqual(
            [len(self.listed("--store", store)) for store in (project / "ours", self.store, "mine")], [1, 1, 1]
        )
        (project / "trainmeter.toml").write_text('\nstor = "x"\n')
        self.assertRegex(
            inside("run", "--", "true", code=2).stderr.decode(), r"(?s)project/trainmeter.toml.*line 2.*`store`"
        )
