"""The recipes for notebooks and for CI, run as they stand."""

import json
from urllib.parse import parse_qs
from xml.etree import ElementTree

from harness import BINARIES, READERS, ROOT, Case, readers, stepping, tier, tool
from receiver import Receiver
from standin import gpus
from test_manual import blocks

ACTIONLINT = tool("workflows/bin/actionlint")
RECIPES = ROOT / "examples/ci"


class WithPrograms(Case):
    def setUp(self):
        super().setUp()
        self.env["PATH"] = f"{BINARIES}:{self.env['PATH']}"


@readers
class Notebooks(WithPrograms):
    def test_each_loads_what_was_measured(self):
        self.trainmeter("run", "--name", "failed", "--", "false", code=1)
        self.trainmeter("parse", ROOT / "tests/fixtures/logs/nccl_tests.log", "--store", self.store)
        for step_s in (0.01, 0.02):
            self.trainmeter("run", "--name", "n", "--", *stepping(30, step_s, samples=8), env=gpus())
        shown = "[round(step_time_s.median(), 4), list(power_w), "
        shown += "round(median_rates['n', 'samples/s']), by_name.values.tolist()]"
        script = "".join(blocks(ROOT / "docs/notebooks.md", "python")) + f"print(json.dumps({shown}))"
        self.assertEqual(json.loads(self.call(READERS, "-c", script).stdout), [0.02, [300, 400], 600, [["n", 2, 350]]])


@readers
class Pipelines(WithPrograms):
    def recipe(self, name):
        script = "import json, sys, yaml; print(json.dumps(yaml.safe_load(open(sys.argv[1]))))"
        return json.loads(self.call(READERS, "-c", script, RECIPES / name).stdout)

    def play(self, scripts, variables):
        """Two pushes and four pull requests. `variables` gives those of a build. Returns what was posted."""
        api = Receiver(self)
        builds = [("", 0.01, 3), ("", 0.01, 0), ("7", 0.012, 4), ("8", 0.005, 0), ("9", None, 4), ("10", 0.01, 0)]
        for number, (request, step_s, code) in enumerate(builds):
            (self.folder / "train.py").write_text(stepping(40, step_s)[2] if step_s else "raise ValueError('broken')")
            env = {"TRAINMETER_STORE": str(self.store), **variables(api.url, str(number), request)}
            for script in scripts:
                self.call("bash", "-eo", "pipefail", "-c", script, env=env, code=code if script is scripts[-1] else 0)
        self.assertEqual([run.get("excluded", False) for run in self.listed()], [False] * 2 + [True] * 4)
        return api.posts

    def assert_comments(self, comments):
        self.assertEqual([text.split("**")[1] for text in comments], ["REGRESSION", "PASS", "REGRESSION", "PASS"])
        self.assertIn("-16.7%", comments[0])

    @tier("actionlint", ACTIONLINT, "actionlint")
    def test_github_actions(self):
        self.call(ACTIONLINT, RECIPES / "github-actions.yml")
        steps = self.recipe("github-actions.yml")["jobs"]["gate"]["steps"]
        fixed = {"TOKEN": "t0ken", "GITHUB_REPOSITORY": "a/b", "GITHUB_STEP_SUMMARY": "summary.md"}
        posts = self.play(
            [step["run"] for step in steps if "run" in step],
            lambda url, number, request: {
                **fixed,
                "GITHUB_API_URL": url,
                "RUN": f"ci-{number}",
                "PULL_REQUEST": request,
            },
        )
        self.assertEqual((posts[0][0], posts[0][1]["authorization"]), ("/repos/a/b/issues/7/comments", "Bearer t0ken"))
        self.assert_comments([json.loads(body)["body"] for _, _, body in posts])
        self.assertIn("**INCONCLUSIVE**", (self.folder / "summary.md").read_text())

    def test_gitlab(self):
        fixed = {"GITLAB_TOKEN": "t0ken", "CI_PROJECT_ID": "5"}
        posts = self.play(
            ["\n".join(self.recipe("gitlab-ci.yml")["speed"]["script"])],
            lambda url, number, request: {
                **fixed,
                "CI_API_V4_URL": url,
                "CI_JOB_ID": number,
                "CI_MERGE_REQUEST_IID": request,
            },
        )
        self.assertEqual((posts[0][0], posts[0][1]["private-token"]), ("/projects/5/merge_requests/7/notes", "t0ken"))
        self.assert_comments([parse_qs(body)["body"][0] for _, _, body in posts])
        self.assertEqual(ElementTree.parse(self.folder / "gate.xml").find("testsuite").get("failures"), "0")
