"""A test's store, seen from outside: `stored`, `put`, `remove` and `paths` on each back end."""

import os
from pathlib import Path

import minio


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
    def setUp(self):
        super().setUp()
        self.bucket = minio.new_bucket()
        self.env |= {**minio.variables(), "TRAINMETER_STORE": f"s3://{self.bucket}/some/prefix"}

    def stored(self, path):
        return minio.request("GET", f"{self.bucket}/some/prefix/{path}")

    def put(self, path, content):
        minio.request("PUT", f"{self.bucket}/some/prefix/{path}", content)

    def remove(self, path):
        minio.request("DELETE", f"{self.bucket}/some/prefix/{path}")

    def paths(self):
        return [key.removeprefix("some/prefix/") for key in minio.keys(self.bucket)]
