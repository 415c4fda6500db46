"""The store's suites on Azure's emulator and on a stand-in for Google Cloud Storage, and their settings."""

import os

import azurite
import test_archive
import test_costs
import test_delivery
import test_losses
import test_store
from azurite import azure
from backends import InAzure, InGcs, gcs
from harness import AGENT, TRAINMETER, Case, slow, stepping


class Settings:
    def assert_refused(self, env, cause):
        for command in (["doctor"], ["collector", "--listen", "127.0.0.1:0"]):
            said = self.trainmeter(*command, env=env, code=1)
            self.assertIn(cause, (said.stdout + said.stderr).decode())
            self.assertNotRegex((said.stdout + said.stderr).decode(), "s3cret|czNjcmV0")

    def test_a_large_file_is_archived_there_with_settings_of_its_own(self):
        self.trainmeter("run", "--store", self.store, "--run-id", "it", "--", *stepping(20))
        (self.store / "it/model.pt").write_bytes(content := os.urandom(9 << 20))
        usual = {name: value for name, value in self.env.items() if name.startswith(("AZURE_", "GOOGLE_"))}
        env = dict.fromkeys(usual, "wrong") | {f"TRAINMETER_TO_{name}": value for name, value in usual.items()}
        self.trainmeter("doctor", "--store", self.store, "--archive-to", self.env["TRAINMETER_STORE"], env=env)
        self.trainmeter("archive", "--store", self.store, "--to", self.env["TRAINMETER_STORE"], "--move", env=env)
        self.assertTrue(self.stored("it/model.pt") == content)
        self.trainmeter("verify")


@azure
class AzureStore(test_store.Suite, Settings, InAzure, Case):
    def test_wrong_settings_are_named_at_the_start(self):
        for env, cause in [
            ({"TRAINMETER_STORE": "az://no-such-container"}, "ContainerNotFound"),
            ({"AZURE_STORAGE_KEY": "czNjcmV0"}, "AuthorizationFailure"),
            ({"AZURE_STORAGE_KEY": "s3cret!"}, "is not well formed"),
            ({"AZURE_STORAGE_KEY": None}, "no Azure credentials"),
            ({"AZURE_STORAGE_KEY": None, "AZURE_STORAGE_SAS_TOKEN": "sv=2019-12-12&sig=s3cret"}, "with a SAS token"),
            ({"AZURE_STORAGE_ACCOUNT": None}, "set AZURE_STORAGE_ACCOUNT"),
            ({"AZURE_STORAGE_ENDPOINT": "127.0.0.1:1"}, "must be a URL"),
            ({"AZURE_STORAGE_CONNECTION_STRING": "AccountKey=s3cret"}, "put it in quotes"),
        ]:
            self.assert_refused(env, cause)

    def test_a_connection_string_with_a_key_or_a_token_works_and_is_not_stored(self):
        token = azurite.container_token(self.bucket)
        for secret in (f"AccountKey={azurite.KEY}", f"SharedAccessSignature={token}"):
            text = f"AccountName={azurite.ACCOUNT};BlobEndpoint={self.env['AZURE_STORAGE_ENDPOINT']};{secret}"
            env = dict.fromkeys(azurite.variables()) | {"AZURE_STORAGE_CONNECTION_STRING": text}
            self.assertEqual(self.measure(["env"], env=env)["status"], "succeeded")
            self.assertFalse([path for path in self.paths() if secret[-24:].encode() in self.stored(path)])
            self.trainmeter("delete", "it", env=env)


@azure
class AzureArchive(test_archive.Suite, InAzure, Case):
    pass


@azure
class AzureLosses(test_losses.Suite, InAzure, Case):
    pass


@azure
@slow
class AzureCosts(test_costs.BucketSuite, InAzure, Case):
    pass


@azure
@slow
class AzureReplicas(test_delivery.BucketReplicas, InAzure, Case):
    pass


@gcs
class GcsStore(test_store.Suite, Settings, InGcs, Case):
    def test_wrong_settings_are_named_at_the_start(self):
        (self.folder / "other").write_text('{"type": "external_account", "client_secret": "s3cret"}')
        (self.folder / "damaged").write_text('{"type": "service_account", "private_key": "s3cret"}')
        for file, cause in [
            (None, "no Google credentials"),
            ('{"private_key": "s3cret"}', "cannot read the file"),
            ("other", "neither a service account's key"),
            ("damaged", "is damaged"),
        ]:
            self.assert_refused({"GOOGLE_APPLICATION_CREDENTIALS": file}, cause)


@gcs
@slow
class GcsArchive(test_archive.Suite, InGcs, Case):
    pass


class Agent(Case):
    def test_it_has_no_store_client(self):
        def has_clients(program):
            with open(program, "rb") as file:
                code = file.read()
            return [words in code for words in (b"x-amz-date", b"x-ms-blob-type", b"x-goog-if-generation-match")]

        self.assertEqual((has_clients(TRAINMETER), has_clients(AGENT)), ([True] * 3, [False] * 3))
