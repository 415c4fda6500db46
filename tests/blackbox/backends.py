"""A test's store, seen from outside: `stored`, `put`, `remove` and `paths` on each back end."""

import json
import os
from pathlib import Path

import azurite
import minio
import nginx
from harness import OPENSSL, tier

gcs = tier("gcs", minio.MINIO and nginx.NGINX and OPENSSL, "minio, nginx and openssl")


class InDirectory:
    def put(self, path, content):
        (self.store / path).parent.mkdir(parents=True, exist_ok=True)
        (self.store / path).write_bytes(content)

    def remove(self, path):
        (self.store / path).unlink()

    def paths(self):
        # Unlike rglob, this passes over a folder that is deleted meanwhile.
        found = (Path(folder, name) for folder, _, names in os.walk(self.store) for name in names)
        return [str(path.relative_to(self.store)) for path in found if path.is_file()]


class InBucket:
    service, scheme = minio, "s3"

    def setUp(self):
        super().setUp()
        self.bucket = self.service.new_bucket()
        self.env |= {**self.variables(), "TRAINMETER_STORE": f"{self.scheme}://{self.bucket}/some/prefix"}

    def variables(self, url=None):
        """With a `url`, the server is reached through that."""
        return self.service.variables(url)

    def stored(self, path):
        return self.service.request("GET", f"{self.bucket}/some/prefix/{path}")

    def put(self, path, content):
        self.service.request("PUT", f"{self.bucket}/some/prefix/{path}", content)

    def remove(self, path):
        self.service.request("DELETE", f"{self.bucket}/some/prefix/{path}")

    def paths(self):
        return [key.removeprefix("some/prefix/") for key in self.service.keys(self.bucket)]


class InAzure(InBucket):
    service, scheme = azurite, "az"


class InGcs(InBucket):
    """Google's XML API is nearly S3's, so MinIO stands in. nginx asks for a token, and translates one header."""

    scheme = "gs"

    def variables(self):
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": f"arn:aws:s3:::{self.bucket}*"}
        minio.request(
            "PUT", self.bucket, json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode(), "policy="
        )
        server = f"""client_max_body_size 0; location / {{
            if ($http_authorization !~ "^Bearer ey") {{ return 401; }}
            proxy_set_header Authorization ""; proxy_set_header If-None-Match $if_new; proxy_pass {minio.endpoint()}/;
        }}"""
        port = nginx.serve(self, server, 'map $http_x_goog_if_generation_match $if_new { 0 "*"; }')
        key = {
            "private_key": self.call(OPENSSL, "genrsa").stdout.decode(),
            "private_key_id": "1",
            "client_email": "a@b.test",
        }
        (self.folder / "key.json").write_text(json.dumps({"type": "service_account", **key}), "utf-8-sig")
        return {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{port}",
            "GOOGLE_APPLICATION_CREDENTIALS": f"{self.folder}/key.json",
        }
