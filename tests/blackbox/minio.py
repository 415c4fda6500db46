"""A real MinIO on loopback, and just enough of an S3 client to check on it from outside."""

import atexit
import datetime
import functools
import hashlib
import hmac
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
import threading
import urllib.error
import urllib.parse
import urllib.request
from xml.etree import ElementTree

from harness import free_port, tier, tool, wait_for

MINIO = tool("services/bin/minio")
KEY, SECRET = "dummy-key", "dummy-secret-for-tests"
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TRUSTED, STARTING = {}, threading.Lock()
s3 = tier("s3", MINIO, "minio")


def serve(*flags, env=None, trusting=None, host="127.0.0.1"):
    """Starts a server that lasts as long as this process. With a CA's file to trust, it is expected on https."""
    folder, port = tempfile.mkdtemp(prefix="minio-"), free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    server = subprocess.Popen(
        [MINIO, "server", "--quiet", "--address", f"{host}:{port}", *flags, f"{folder}/data"],
        env={**settings, **(env or {}), "HOME": folder, "PATH": os.environ["PATH"]},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(lambda: (server.kill(), server.wait(), shutil.rmtree(folder)))
    url = f"{'https' if trusting else 'http'}://{host}:{port}"
    TRUSTED[url] = trusting and ssl.create_default_context(cafile=trusting)

    def is_ready():
        try:
            return request("GET", "", url=url)
        except OSError:
            return False

    wait_for(is_ready, "MinIO")
    return url


shared = functools.cache(serve)


def endpoint():
    with STARTING:
        return shared()


def new_bucket(url=None):
    bucket = f"bucket-{secrets.token_hex(6)}"
    request("PUT", bucket, url=url)
    return bucket


def variables(url=None):
    return {"AWS_ENDPOINT_URL": url or endpoint(), "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def request(*arguments, **options):
    return exchange(*arguments, **options)[1]


def exchange(method, path, body=b"", query="", url=None, headers=None):
    """The headers and the body of the answer to one request, signed with Signature Version 4."""
    url, path = url or endpoint(), "/" + urllib.parse.quote(path)
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    headers = {
        "host": url.partition("://")[2],
        **(headers or {}),
        "x-amz-content-sha256": hashlib.sha256(body).hexdigest(),
        "x-amz-date": now,
    }
    lines = [f"{name}:{value}" for name, value in headers.items()]
    canonical = "\n".join([method, path, query, *lines, "", ";".join(headers), headers["x-amz-content-sha256"]])
    scope = [now[:8], "us-east-1", "s3", "aws4_request"]
    signed = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(canonical.encode()).hexdigest()])
    signature = functools.reduce(
        lambda key, text: hmac.digest(key, text.encode(), "sha256"), [*scope, signed], f"AWS4{SECRET}".encode()
    )
    credential = f"Credential={KEY}/{'/'.join(scope)}, SignedHeaders={';'.join(headers)}, Signature={signature.hex()}"
    headers |= {"authorization": f"AWS4-HMAC-SHA256 {credential}", "content-type": "application/octet-stream"}
    direct = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUSTED[url] or NO_TLS)
    )
    with direct.open(urllib.request.Request(f"{url}{path}?{query}", body or None, headers, method=method)) as response:
        return response.headers, response.read()


def keys(bucket):
    listing = ElementTree.fromstring(request("GET", bucket, query="list-type=2"))
    return [key.text for key in listing.findall(".//{*}Key")]
