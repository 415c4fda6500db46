"""Azure's emulator on loopback, and just enough of a client to check on it from outside."""

import atexit
import base64
import functools
import hmac
import os
import secrets
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request
from xml.etree import ElementTree

from harness import TOOLS, free_port, listens, tier, wait_for

AZURITE = TOOLS / "azurite/node_modules/.bin/azurite-blob"
ACCOUNT, KEY = "dummyaccount", base64.b64encode(b"dummy-key-for-tests-only").decode()
STARTING = threading.Lock()
azure = tier("azure", AZURITE.exists() and shutil.which("node"), "azurite from npm")


@functools.cache
def serve():
    port = free_port()
    flags = ["--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--loose"]
    server = subprocess.Popen(
        [AZURITE, *flags, "--blobHost", "127.0.0.1", "--blobPort", str(port)],
        env={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}", "PATH": os.environ["PATH"]},
        stdout=subprocess.DEVNULL,
    )
    atexit.register(lambda: (server.kill(), server.wait()))
    wait_for(lambda: listens(port), "Azurite")
    return f"http://127.0.0.1:{port}"


def endpoint():
    with STARTING:
        return serve()


def variables(url=None):
    return {
        "AZURE_STORAGE_ENDPOINT": f"{url or endpoint()}/{ACCOUNT}",
        "AZURE_STORAGE_ACCOUNT": ACCOUNT,
        "AZURE_STORAGE_KEY": KEY,
    }


def sign(text):
    return base64.b64encode(hmac.digest(base64.b64decode(KEY), text.encode(), "sha256"))


def account_token():
    fields = {
        "sp": "rwdlc",
        "ss": "b",
        "srt": "sco",
        "st": "",
        "se": "2099-01-01",
        "sip": "",
        "spr": "",
        "sv": "2019-12-12",
    }
    signature = sign("\n".join([ACCOUNT, *fields.values(), ""]))
    return urllib.parse.urlencode({key: value for key, value in fields.items() if value} | {"sig": signature})


def container_token(container):
    """As the portal makes one for a container."""
    resource = f"/blob/{ACCOUNT}/{container}"
    fields = {"sp": "rcwdl", "se": "2099-01-01", "sv": "2019-12-12", "sr": "c"}
    signed = "\n".join([fields["sp"], "", fields["se"], resource, "", "", "", fields["sv"], fields["sr"], *[""] * 6])
    return urllib.parse.urlencode(fields | {"sig": sign(signed)})


def request(method, path, body=b"", query=""):
    url = f"{endpoint()}/{ACCOUNT}/{urllib.parse.quote(path)}?{query}&{account_token()}"
    headers = {"x-ms-blob-type": "BlockBlob", "content-type": "application/octet-stream"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(
        urllib.request.Request(url, body if method == "PUT" else None, headers, method=method)
    ) as response:
        return response.read()


def new_bucket():
    container = f"container-{secrets.token_hex(6)}"
    request("PUT", container, query="restype=container")
    return container


def keys(container):
    listing = ElementTree.fromstring(request("GET", container, query="restype=container&comp=list"))
    return [name.text for name in listing.findall(".//Blob/Name")]
