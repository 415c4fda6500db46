"""One job is one run, though launchers' ids repeat. The launchers' variables are set by hand."""

from harness import AGENT, TRAINMETER, Case, namespaces, stepping, wait_for

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": "/home/a", "SLURM_PROCID": "0"}
REQUEUED = {"SLURM_RESTART_COUNT": "1"}


def srun(size, **more):
    return [{**STEP, "SLURM_STEP_NUM_TASKS": str(size), "SLURM_PROCID": str(rank), **more} for rank in range(size)]


def torchrun(size, launch, restarts=0):
    """One rank on each node, under a script that fixes --rdzv-id."""
    shared = {"TORCHELASTIC_RUN_ID": "101", "TORCHELASTIC_RESTART_COUNT": str(restarts), "WORLD_SIZE": str(size)}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    error_file = "/tmp/torchelastic_{}-{}/101_x/attempt_{}/0/error.json".format
    return [
        {**shared, "RANK": str(rank), "TORCHELASTIC_ERROR_FILE": error_file(launch, rank, restarts)}
        for rank in range(size)
    ]


class Suite:
    def launch(self, ranks, *job, code=0, flags=()):
        command = [*self.program, "--name", "n", *flags, "--", *(job or ["sh", "-c", f"exit {code}"])]
        for agent in [self.start(*command, env=variables) for variables in ranks]:
            self.finish(agent, code)

    def assert_runs(self, *expected):
        """Each run's status and number of attempts, oldest first."""
        wait_for(lambda: all(run["status"] != "running" for run in self.listed()), "the runs to end")
        self.assertEqual([(run["status"], len(run["attempts"])) for run in self.listed()], list(expected))

    def test_two_jobs_with_the_same_ids_are_two_runs(self):
        self.launch(torchrun(3, "first"), code=1)
        self.launch(torchrun(3, "second"))
        self.launch(srun(2))
        self.launch(srun(2))
        self.assert_runs(("failed", 3), ("succeeded", 3), ("succeeded", 2), ("succeeded", 2))

    def test_workers_that_torchrun_restarts_stay_one_run(self):
        self.launch(torchrun(2, "first"))
        self.launch(torchrun(2, "second"), code=1)
        self.launch(torchrun(2, "second", restarts=1))
        self.assert_runs(("succeeded", 2), ("succeeded", 4))

    def test_a_node_that_joins_an_elastic_job_joins_its_run(self):
        self.launch(torchrun(2, "first"), "sh", "-c", "exit ${CODE:-143}", code=143)
        self.launch([rank | {"CODE": "0"} for rank in reversed(torchrun(3, "first"))], "sh", "-c", "exit ${CODE:-143}")
        self.assert_runs(("succeeded", 5))

    def test_a_second_command_in_a_worker_does_not_hide_the_firsts_failure(self):
        self.launch(torchrun(2, "first"), code=1)
        self.launch(torchrun(2, "first"), "true")
        self.assert_runs(("failed", 2), ("succeeded", 2))

    def test_repeats_in_a_batch_script_keep_their_own_rates(self):
        for step_s in ("0.01", "0.02"):
            self.launch([SCRIPT], *stepping(20, step_s))
        self.launch([SCRIPT], *stepping(20, step_s))
        self.assertEqual([round(run["throughput"][0]["steady"]) for run in self.listed()], [100, 50, 50])

    def test_a_requeue_on_fewer_nodes_and_with_other_words_is_the_same_run(self):
        self.launch(srun(3), code=143)
        self.launch(srun(2, **REQUEUED), "true", "--resume-from", "ck1")
        self.assert_runs(("succeeded", 5))
        self.assertTrue(self.only_run()["completeness"]["complete"])

    def test_a_requeue_goes_on_with_the_command_that_was_cut_off_and_no_other(self):
        self.launch([SCRIPT], flags=["--label", "size=small"])
        self.launch([SCRIPT], flags=["--label", "size=large"], code=143)
        for size in ("large", "huge"):
            self.launch([SCRIPT | REQUEUED], flags=["--label", f"size={size}"])
        self.assert_runs(("succeeded", 1), ("succeeded", 2), ("succeeded", 1))


class WithNoService(Suite, Case):
    program = (TRAINMETER, "run")


class ThroughReplicas(Suite, Case):
    def setUp(self):
        super().setUp()
        self.program = (AGENT, "run", "--collector", ",".join(self.collector()[1] for _ in range(2)))


@namespaces
class OtherMachines(Case):
    def test_a_rank_that_is_given_our_variables_on_a_machine_with_no_agent_can_still_report(self):
        # It runs the job here, and then with a temporary folder in which there is nothing of ours.
        elsewhere = """unshare -rm sh -c 'mount -t tmpfs other "$TMPDIR" && exec "$@"' sh"""
        (self.folder / "srun").write_text(f'#!/bin/sh\n"$@" && {elsewhere} "$@"\n')
        (self.folder / "srun").chmod(0o755)
        for user in ("1000", "0"):
            as_user = ["unshare", f"--map-user={user}", f"--map-group={user}"]
            self.call(*as_user, TRAINMETER, "run", "--run-id", f"of-{user}", "--", "./srun", *stepping(10))
            steps = self.result(f"of-{user}")["steps"]["observed"]
            self.assertEqual((steps, list((self.folder / "tmp").iterdir())), (10, []))
