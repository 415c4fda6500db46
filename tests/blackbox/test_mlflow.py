"""`export` and a collector's `--export-to`, against a real MLflow server."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import urllib.request
from urllib.parse import urlencode

import nginx
from harness import AGENT, NOWHERE, ROOT, TOOLS, TRAINMETER, Case, free_port, get, python, stepping, tier, wait_for
from proxy import Proxy
from standin import gpus

MLFLOW = TOOLS / "mlflow/bin/mlflow"
TRAINING = """
    import json, os, time
    began = time.time()
    with open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1) as events:
        for step in range(1, 601):
            time.sleep(max(0, began + step * 0.005 - time.time()))
            values = {"loss": 600 / step, "top1%": step / 6, **{f"m{number}": step for number in range(6)}}
            print(json.dumps({"step": step, "time": began + step * 0.005, "samples": 8, **values}), file=events)
"""


@tier("mlflow", MLFLOW.exists() and nginx.NGINX, "mlflow from pip, and nginx")
class Mlflow(Case):
    @classmethod
    def setUpClass(cls):
        stack, port = contextlib.ExitStack(), free_port()
        cls.addClassCleanup(stack.close)
        folder, cls.url = stack.enter_context(tempfile.TemporaryDirectory()), f"http://127.0.0.1:{port}"
        quiet = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        server = subprocess.Popen(
            [
                MLFLOW,
                "server",
                "--backend-store-uri",
                "sqlite:///runs.db",
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
                "--workers",
                "1",
            ],
            cwd=folder,
            env={
                "PATH": f"{MLFLOW.parent}:{os.environ['PATH']}",
                "HOME": folder,
                "AWS_EC2_METADATA_DISABLED": "true",
                **quiet,
            },
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(lambda: (os.killpg(server.pid, signal.SIGKILL), server.wait()))

        def is_up():
            with contextlib.suppress(OSError):
                return get(f"{cls.url}/health")

        wait_for(is_up, "MLflow")

    def setUp(self):
        super().setUp()
        self.env |= {"MLFLOW_TRACKING_URI": self.url, "MLFLOW_EXPERIMENT_NAME": self.folder.name}

    def ask(self, path, **query):
        return json.loads(get(f"{self.url}/api/2.0/mlflow/{path}?{urlencode(query)}"))

    def post(self, path, **body):
        headers = {"content-type": "application/json"}
        return json.loads(
            get(urllib.request.Request(f"{self.url}/api/2.0/mlflow/{path}", json.dumps(body).encode(), headers))
        )

    def runs(self):
        """Each one's info, with its params, metrics and tags as dictionaries."""
        found = self.post("experiments/search", filter=f"name = '{self.folder.name}'", max_results=1).get(
            "experiments", []
        )
        runs = self.post("runs/search", experiment_ids=[one["experiment_id"] for one in found]).get("runs", [])
        return [
            run["info"]
            | {
                part: {one["key"]: one["value"] for one in run["data"].get(part, [])}
                for part in ("params", "metrics", "tags")
            }
            for run in runs
        ]

    def history(self, run, key):
        return self.ask("metrics/get-history", run_id=run["run_id"], metric_key=key, max_results=5000)["metrics"]

    def test_a_run_arrives_whole_and_once_and_a_changed_one_replaces_it(self):
        result = self.measure(
            python(TRAINING), "--label", "bs=8", "--interval", "200ms", env=gpus("healthy=1 gpus=4 fault=xid")
        )
        for export in [self.start(TRAINMETER, "export", "it", "--to", "mlflow") for _ in range(2)]:
            self.finish(export, {0, 1})
        said = json.loads(self.trainmeter("export", "it", "--to", "mlflow", "--json").stdout)
        (run,) = self.runs()
        self.assertEqual((run["run_id"], run["run_name"], run["status"]), (said["mlflow_run_id"], "it", "FINISHED"))
        self.assertEqual(
            (run["params"]["bs"], run["params"]["gpus"], run["tags"]["trainmeter.findings"]), ("8", "4", "xid")
        )
        figures = [
            run["metrics"][name] for name in ("trainmeter/samples_per_s", "loss", "top1_", "system/gpu_utilisation_pct")
        ]
        self.assertEqual(figures, [result["throughput"][0]["steady"], 1, 100, 96])
        self.assertIn("Xid 48", run["tags"]["mlflow.note.content"])
        loss = self.history(run, "loss")
        for point in (point for point in loss if point["step"] > 100):
            self.assert_near(point["value"], 600 / point["step"], 0.03)
        report = get(f"{self.url}/get-artifact?run_id={run['run_id']}&path=report.html")
        self.assertTrue(report == self.stored("it/result/report.html"))

        self.trainmeter("export", "last", "--to", "mlflow")
        self.assertEqual((self.runs(), self.history(run, "loss"), len(loss) > 100), ([run], loss, True))
        self.trainmeter("edit", "it", "--label", "bs=16")
        self.trainmeter("export", "it", "--to", "mlflow")
        self.assertEqual([run["params"]["bs"] for run in self.runs()], ["16"])

    def test_a_nan_a_saved_log_and_the_same_id_in_another_store(self):
        self.measure(stepping(20, loss="NaN"))
        self.trainmeter("parse", ROOT / "tests/fixtures/logs/hf_trainer.log", "--store", "other", "--run-id", "it")
        for store in (self.store, "other"):
            self.trainmeter("export", "it", "--to", "mlflow", "--store", store)
        outcomes = {run["status"]: str(run["metrics"]["loss"]) == "NaN" for run in self.runs()}
        self.assertEqual(outcomes, {"FAILED": True, "FINISHED": False})

    def test_collectors_export_each_run_once_after_an_outage_and_their_own_restart(self):
        way = Proxy(self.url)
        self.addCleanup(way.close)
        way.set_fault("refuse")
        flags, env = ["--export-to", "mlflow", "--lease", "4s"], {"MLFLOW_TRACKING_URI": way.url}
        first, url = self.collector(*flags, env=env)
        self.call(AGENT, "run", "--collector", url, "--run-id", "early", "--require-stored", "--", *stepping(20))
        wait_for(lambda: "tried again" in first.log.read_text(), "a first try")
        first.kill()
        urls = [self.collector(*flags, env=env)[1] for _ in range(2)]
        way.set_fault(None)
        self.call(AGENT, "run", "--collector", ",".join(urls), "--run-id", "late", "--", "false", code=1)
        wait_for(lambda: not list(self.store.glob(".trainmeter/outbox/*/*")), "an empty outbox")
        self.assertEqual(
            sorted((run["run_name"], run["status"]) for run in self.runs()), [("early", "FINISHED"), ("late", "FAILED")]
        )

    def test_credentials_are_sent_and_never_shown_and_wrong_settings_are_named(self):
        self.measure(stepping(5))
        rights = f"Bearer s3cret|Basic {base64.b64encode(b'ada:s3cret').decode()}"
        guard = f'if ($http_authorization !~ "^({rights})$") {{ return 401; }}'
        address = f"127.0.0.1:{nginx.serve(self, f'location /ml/ {{ {guard} proxy_pass {self.url}/; }}')}"
        uri, said = f"http://{address}/ml", []
        for env in [
            {"URI": uri, "TOKEN": "s3cret"},
            {"URI": uri, "USERNAME": "ada", "PASSWORD": "s3cret"},
            {"URI": f"http://ada:s3cret@{address}/ml/"},
        ]:
            env = {f"MLFLOW_TRACKING_{name}": value for name, value in env.items()}
            said += [self.trainmeter("doctor", env=env), self.trainmeter("export", "it", "--to", "mlflow", env=env)]
        self.assertEqual(len(self.runs()), 1)
        for wrong, cause in [
            (f"http://ada:s3cret2@{address}/ml", b"check MLFLOW_TRACKING_TOKEN"),
            (f"http://{address}", b"not as MLflow does"),
            ("postgresql://ada:s3cret@db.test/runs", b"must be an MLflow server's address"),
            (None, b"set MLFLOW_TRACKING_URI"),
        ]:
            for command in (["export", "it", "--to"], ["collector", "--listen", "127.0.0.1:0", "--export-to"]):
                said.append(self.trainmeter(*command, "mlflow", env={"MLFLOW_TRACKING_URI": wrong}, code=1))
                self.assertIn(cause, said[-1].stderr)
        said.append(self.trainmeter("doctor", env={"MLFLOW_TRACKING_URI": f"http://ada:s3cret@{NOWHERE}"}, code=1))
        self.assertIn(b"cannot be reached", said[-1].stdout)
        self.assertNotIn(b"s3cret", b"".join(one.stdout + one.stderr for one in said))
