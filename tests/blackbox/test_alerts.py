"""A webhook is told of each event once, and the dashboard's queries work on a real Prometheus."""

import json
import re
import shutil
import time
from urllib.parse import urlencode

import minio
from backends import InBucket, InDirectory
from harness import AGENT, ROOT, TRAINMETER, Case, free_port, get, listens, python, stepping, tier, wait_for
from receiver import Receiver
from standin import gpus

SECRET = "/services/T0/B0/s3cretOfTheHook"
PROMETHEUS = shutil.which("prometheus")
CRASHES = python("raise ValueError('<!channel> a label is out of range')")


class Suite:
    def setUp(self):
        super().setUp()
        self.slack = Receiver(self)
        self.hook = {"TRAINMETER_WEBHOOK_URL": self.slack.url + SECRET}

    def texts(self):
        return [json.loads(body)["text"] for _, _, body in self.slack.posts]

    def wait_until_all_is_sent(self):
        wait_for(lambda: not [path for path in self.paths() if re.match(r"\.trainmeter/(outbox|open)/", path)], "quiet")

    def assert_secret_is_kept(self, *said):
        self.assertNotIn(b"s3cretOf", b"".join([*said, *map(self.stored, self.paths()), str(self.paths()).encode()]))

    def test_replicas_tell_each_event_once_with_its_cause_and_a_link(self):
        flags = ["--lease", "4s", "--pages-url", "https://pages.test/"]
        collectors, urls = zip(*(self.collector(*flags, env=self.hook) for _ in range(3)), strict=True)
        run = [AGENT, "run", "--collector", ",".join(urls), "--flush-timeout", "60s", "--run-id"]
        job = ["sh", "-c", '"$@"; exec sleep 600', "-", *stepping(30, loss="NaN")]
        sick = self.start(*run, "sick", "--hang-after", "3s", "--", *job, env=gpus("healthy=1 fault=xid on=1"))
        self.call(*run, "fine", "--", *stepping(20))
        ranks = [
            self.start(
                AGENT,
                "run",
                "--collector",
                url,
                "--run-id",
                "wide",
                "--agents",
                "3",
                "--rank",
                str(rank),
                "--",
                *CRASHES,
            )
            for rank, url in enumerate(urls)
        ]
        for agent in ranks:
            self.finish(agent, 1)
        wait_for(lambda: "hangs" in str(self.texts()), "the hang")
        # Whichever wrote its files, another takes over, and sees the same events.
        for collector in collectors[:2]:
            collector.terminate()
        time.sleep(4)
        sick.terminate()
        self.finish(sick, 143)
        self.wait_until_all_is_sent()
        told = [
            (re.search(r"\((\w+)", text)[1], what)
            for text in self.texts()
            for what in re.findall(r"has \w+|hangs", text.split("\n")[0])
        ]
        expected = [("sick", what) for what in ("hangs", "has failed", "has faulty", "has gone")]
        self.assertEqual(sorted(told), [*expected, ("wide", "has failed")])
        (wide,) = [text for text in self.texts() if "(wide" in text]
        self.assertRegex(
            wide, r"(?s)ValueError: &lt;!channel&gt; a label is out of range.*\n<https://pages.test/runs/wide>$"
        )
        self.assertIn("Xid 48", str(self.texts()))
        self.assertEqual(
            {(path, headers["content-type"]) for path, headers, _ in self.slack.posts}, {(SECRET, "application/json")}
        )
        self.assert_secret_is_kept(*(collector.log.read_bytes() for collector in collectors))


class InFolder(Suite, InDirectory, Case):
    def test_run_tells_by_itself_and_a_run_that_is_made_anew_is_told_anew(self):
        flags = ["--webhook", self.hook["TRAINMETER_WEBHOOK_URL"]]
        for count in (1, 2):
            self.measure(["sh", "-c", "env >&2; exit 3"], *flags, code=3)
            self.assertEqual(len(self.texts()), count)
            self.assertRegex(self.texts()[-1], "has failed\n• exit code 3\n.*/it/result/report.html$")
            self.assert_secret_is_kept()
            self.trainmeter("delete", "it")
        self.measure(stepping(5), *flags)
        self.assertEqual(len(self.texts()), 2)

    def test_a_message_outlasts_an_outage_and_the_process_that_wrote_it(self):
        self.slack.status = 503
        self.measure(CRASHES, "--quiet", env=self.hook, code=1)
        self.assert_one_warning(self.last.stderr, "answered 503")
        self.assert_secret_is_kept(self.last.stderr)
        refused = self.slack.refused
        self.collector("--lease", "4s", env=self.hook)
        wait_for(lambda: self.slack.refused > refused, "the collector to take it over")
        self.slack.status = 200
        self.wait_until_all_is_sent()
        self.assertEqual(len(self.texts()), 1)

    def test_wrong_settings_are_named_before_the_job_and_doctor_tries_them(self):
        wrong = {"TRAINMETER_WEBHOOK_URL": f"hooks.slack.test{SECRET}"}
        said = [
            self.trainmeter("run", "--", "touch", "ran", env=wrong, code=2),
            self.trainmeter("collector", env=wrong, code=1),
        ]
        self.assertEqual(
            [b"must be a URL" in one.stderr for one in said] + [(self.folder / "ran").exists()], [True, True, False]
        )
        self.assertIn(b"has taken a test message", self.trainmeter("doctor", env=self.hook).stdout)
        self.slack.status = 404
        said += [self.trainmeter("doctor", env=self.hook, code=1), self.trainmeter("run", "--help", env=self.hook)]
        self.assertIn(b"404 Not Found; check its address", said[2].stdout)
        self.assert_secret_is_kept(*(one.stdout + one.stderr for one in said))


@minio.s3
class OnS3(Suite, InBucket, Case):
    pass


@tier("prometheus", PROMETHEUS, "prometheus")
class Dashboard(Case):
    def test_every_query_has_data_and_two_collectors_do_not_count_a_run_twice(self):
        (self.folder / "tokens").write_text("token-of-team-a a\n")
        (self.folder / "token").write_text("token-of-team-a")
        collectors = [
            self.collector("--http", "127.0.0.1:0", "--token-file", "tokens", "--lease", "8s") for _ in range(2)
        ]
        flags = ["--collector", collectors[0][1], "--token-file", "token", "--run-id", "it"]
        job = self.start(
            TRAINMETER,
            "run",
            *flags,
            "--",
            *stepping(100_000, 0.05, samples=8, loss="NaN"),
            env=gpus("healthy=1 gpus=4"),
        )
        targets = [self.http_url(collector).removeprefix("http://") for collector, _ in collectors]
        scraped = {
            "job_name": "trainmeter",
            "static_configs": [{"targets": targets}],
            "authorization": {"credentials_file": "token"},
        }
        (self.folder / "prometheus.yml").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scraped]})
        )
        port = free_port()
        with (self.folder / "prometheus.log").open("w") as log:
            self.start(
                PROMETHEUS,
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                f"--web.listen-address=127.0.0.1:{port}",
                stderr=log,
            )
        wait_for(lambda: listens(port) and "ready" in (self.folder / "prometheus.log").read_text(), "Prometheus")

        def ask(query):
            for name, value in [("$namespace", "a"), ("$run", ".*"), ("$__rate_interval", "20s")]:
                query = query.replace(name, value)
            return json.loads(get(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}"))["data"][
                "result"
            ]

        wait_for(lambda: len(ask('trainmeter_run_throughput{window="recent"}')) == 2, "both collectors' figures")
        dashboard, values = json.loads((ROOT / "kubernetes/chart/grafana/dashboard.json").read_text()), {}
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                found = wait_for(lambda target=target: ask(target["expr"]), panel["title"])
                self.assertLessEqual(
                    set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))), set(found[0]["metric"])
                )
                values[panel["title"]] = [float(one["value"][1]) for one in found]
        self.assertEqual(
            [values[title] for title in ("Live runs", "GPUs in use", "Runs that hang or went NaN")], [[1], [4], [1]]
        )
        self.assertEqual(
            ([round(rate) for rate in values["Throughput"]], values["GPU utilisation"]), ([160], [0.96] * 3)
        )
        for variable, expected in zip(dashboard["templating"]["list"][1:], ("a", "it"), strict=True):
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            self.assertEqual({one["metric"][label] for one in ask(series)}, {expected})
        job.terminate()
        job.wait()
