"""The chart's other ways of being installed."""

import json
import re

import minio
from kube import CHART, DISK, SMALL, OnCluster, call, eventually, helm, install, job, manifest, template


class Chart(OnCluster):
    def test_with_only_a_namespaces_admin_on_a_volume_that_is_archived(self):
        # The cluster's own admin provides the disk, and nothing else.
        (disk := DISK / self.namespace).mkdir()
        disk.chmod(0o777)
        claim = {"name": "trainmeter-store", "namespace": self.namespace}
        volume = {
            "capacity": {"storage": "50Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(disk)},
            "claimRef": claim,
        }
        self.create(manifest("PersistentVolume", self.namespace, spec=volume))
        self.kubectl("create rolebinding alice --clusterrole admin --user alice")
        keys, url = {name: value for name, value in install().items() if "KEY" in name}, install()["AWS_ENDPOINT_URL"]
        self.create(manifest("Secret", "aws-secret", stringData=keys))
        bucket = minio.new_bucket(url)
        values = SMALL | {
            "clusterScoped": False,
            "store": {"archiveToS3": True},
            "s3": {"url": f"s3://{bucket}", "endpoint": url},
        }
        notes = helm("install", self.namespace, values, "--kube-as-user", "alice")
        kept = self.secret("trainmeter-token", "token"), self.secret("trainmeter-tls", "ca.crt")
        helm("upgrade", self.namespace, values, "--kube-as-user", "alice")
        self.assertEqual((self.secret("trainmeter-token", "token"), self.secret("trainmeter-tls", "ca.crt")), kept)

        # The notes' own commands, with one injected file applied twice.
        (self.folder / "job.yaml").write_text(json.dumps(job("twice", template("steps 10", labels={}))))
        measure, read = re.search(r"(?s)To measure a job:(.*)To see the results:(.*)", notes).groups()
        self.env["PATH"] += f":{DISK}/images/trainmeter-collector/trainmeter"
        for _ in range(2):
            self.call("bash", "-eo", "pipefail", "-c", measure.replace("kubectl", "kubectl --as alice"))
            self.wait_for_job("twice")
            self.kubectl("delete job twice")
        eventually(lambda: self.call("bash", "-c", read).stdout.count(b"succeeded") == 2, "two runs")
        archive = {**install(), "TRAINMETER_STORE": f"s3://{bucket}"}
        eventually(lambda: self.trainmeter("list", env=archive).stdout.count(b"succeeded") == 2, "the archive")
        self.assertEqual(len(list(disk.glob("experiments/twice-*/manifest.json"))), 2)

    def test_the_api_server_accepts_nfs_a_role_and_replicas(self):
        role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/x"}
        values = {
            "volume": {"nfs": {"server": "nfs.test", "path": "/export", "mountOptions": ["hard"]}},
            "store": {"archiveToS3": True},
            "s3": {"url": "s3://bucket/runs", "credentials": "role"},
            "collector": {"replicas": 3, "serviceAccount": {"annotations": role}},
            "image": {"registry": "registry.test/team", "pullSecrets": ["login"]},
        }
        created = self.kubectl(
            "create --dry-run=server --warnings-as-errors -o yaml -f -", input=helm("template", self.namespace, values)
        )
        for expected in (
            "server: nfs.test",
            "role/x",
            "--image=registry.test/team/trainmeter-agent:",
            "--pull-secret=login",
        ):
            self.assertIn(expected, created)
        self.assertNotIn("AWS_SECRET_ACCESS_KEY", created)

    def test_the_api_server_accepts_the_other_clouds_and_the_outlets(self):
        gcs, azure = {"url": "gs://b/runs"}, {"url": "az://c/runs", "account": "acct", "clientId": "c1ient"}
        outlets = {"notify": {"secret": "slack"}, "mlflow": {"trackingUri": "http://mlflow", "secret": "login"}}
        for values, expected, absent in [
            ({"store": {"kind": "gcs"}, "gcs": gcs}, ["value: gs://b/runs", "--instance-credentials"], "/gcs"),
            (
                {"store": {"archiveToGcs": True}, "gcs": gcs | {"credentials": "secret"}},
                ["--archive-to=gs://b/runs", "/gcs/key.json", "secretName: gcs-secret"],
                "--instance-credentials",
            ),
            (
                {"store": {"kind": "azure"}, "azure": azure},
                ['azure.workload.identity/use: "true"', "azure.workload.identity/client-id: c1ient", "value: acct"],
                "AZURE_STORAGE_KEY",
            ),
            (
                {"store": {"archiveToAzure": True}, "azure": azure | {"credentials": "secret"}},
                ["--archive-to=az://c/runs", "name: azure-secret"],
                "azure.workload.identity",
            ),
            (
                outlets | {"grafana": {"enabled": True}},
                [
                    "TRAINMETER_WEBHOOK_URL",
                    "--export-to=mlflow",
                    "name: login",
                    'grafana_dashboard: "1"',
                    "GPUs in use",
                ],
                "--archive-to",
            ),
        ]:
            rendered = helm("template", self.namespace, values)
            created = self.kubectl("create --dry-run=server --warnings-as-errors -o yaml -f -", input=rendered)
            self.assertEqual([words for words in [*expected, absent] if words in created], expected)

    def test_cert_manager_prometheus_and_old_clusters_are_rendered(self):
        values = {"tls": {"certManager": True}, "prometheus": {"enabled": True, "tokenSecret": "scraper"}}
        rendered = helm("template", "tools", values, "--kube-version", "1.28.3")
        for expected in (
            "inject-ca-from: tools/trainmeter-tls",
            "kind: Certificate",
            "--no-sidecar",
            "TrainingJobHangs",
        ):
            self.assertIn(expected, rendered)
        self.assertNotIn("tls.key:", rendered)

    def test_a_store_that_can_be_shared_gets_two_collectors(self):
        shared = {"volume": {"accessMode": "ReadWriteMany"}}
        for values, replicas in [({}, 1), (shared, 2), (shared | {"collector": {"replicas": 1}}, 1)]:
            rendered = helm("template", "tools", values, "--show-only", "templates/collector.yaml")
            self.assertIn(f"replicas: {replicas}\n", rendered)

    def test_wrong_values_are_refused_with_the_reason(self):
        for setting, reason in [
            ("colector.replicas=2", "colector"),
            ("collector.replicas=2", "ReadWriteMany"),
            ("store.kind=s3", "s3.url"),
            ("gcs.url=gs://b", "store.archiveToGcs"),
            ("store.kind=azure,azure.url=az://c,azure.account=a", "azure.clientId"),
        ]:
            self.assertIn(reason, call("helm", "template", CHART, "--set", setting, check=False).stderr)
