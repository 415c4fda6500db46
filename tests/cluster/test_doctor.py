"""`doctor --cluster`. Kubernetes runs its Job, the test does mpi-operator's part, and nobody does the others'."""

import json
import signal

from harness import TRAINMETER
from kube import OnCluster, eventually
from operators import mpi_pods

KINDS = "jobs,pods,mpijobs,tfjobs,pytorchjobs,jobsets,rayjobs"


class Doctor(OnCluster):
    def doctor(self, *flags):
        return self.start(TRAINMETER, "doctor", "--cluster", "-n", self.namespace, *flags)

    def test_it_says_which_operators_work_and_leaves_nothing(self):
        doctor = self.doctor("--json", "--timeout", "75s")
        (owner,) = eventually(lambda: self.get("mpijobs"), "the MPIJob")
        launcher, worker = (owner["spec"]["mpiReplicaSpecs"][role]["template"] for role in ("Launcher", "Worker"))
        launcher["spec"]["restartPolicy"] = worker["spec"]["restartPolicy"] = "Never"
        self.create(*mpi_pods(owner, launcher, worker, 1))
        name, status = owner["metadata"]["name"], {"conditions": [{"type": "Succeeded", "status": "True"}]}
        self.wait_for_job(f"{name}-launcher")
        self.kubectl(f"patch mpijob {name} --type merge -p", json.dumps({"status": status}))

        told = {
            one["subject"]: f"{one['verdict']} {one['detail']}" for one in json.loads(self.finish(doctor, 1).stdout)
        }
        self.assertRegex(told.pop("Job"), "ok one run of worker-0, worker-1, at .* steps/s")
        self.assertRegex(told.pop("MPIJob"), "ok one run of launcher-0, worker-0, at .* steps/s")
        self.assertRegex(told.pop("not installed"), "note MPIJob v1, JAXJob, .*Volcano Job")
        unmanned = ["PyTorchJob", "TFJob", "JobSet", "RayJob"]
        self.assertEqual(told, dict.fromkeys(unmanned, "problem no operator has taken it up yet"))
        eventually(lambda: not self.get(KINDS), "the cleaning")

    def test_ctrl_c_removes_its_jobs(self):
        doctor = self.doctor()
        eventually(lambda: self.get("rayjobs"), "the last of the jobs")
        doctor.send_signal(signal.SIGINT)
        self.finish(doctor, 130)
        eventually(lambda: not self.get(KINDS), "the cleaning")
