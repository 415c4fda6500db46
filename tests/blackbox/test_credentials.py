"""Each source of S3 credentials: a stand-in on loopback hands out keys that the real MinIO takes."""

import http.server
import json
import ssl
import threading

import minio
from harness import Case, tier, tool

OPENSSL = tool("services/bin/openssl")
KEYS = {"AccessKeyId": minio.KEY, "SecretAccessKey": minio.SECRET, "Expiration": "2099-01-01T00:00:00Z"}


class Issuer(http.server.BaseHTTPRequestHandler):
    """STS, the EKS Pod Identity agent and the instance metadata service in one."""

    def answer(self):
        self.server.requests.append(f"{self.path} {self.headers['Authorization']}")
        if "AssumeRoleWithWebIdentity" in self.path:
            keys = "".join(f"<{name}>{value}</{name}>" for name, value in {**KEYS, "SessionToken": ""}.items())
            result = (
                f"<AssumeRoleWithWebIdentityResult><Credentials>{keys}</Credentials></AssumeRoleWithWebIdentityResult>"
            )
            body = f"<AssumeRoleWithWebIdentityResponse>{result}</AssumeRoleWithWebIdentityResponse>"
        else:
            body = json.dumps({**KEYS, "Token": ""}) if self.path.endswith("role") else "role"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@minio.s3
class Credentials(Case):
    def setUp(self):
        super().setUp()
        bucket = self.folder.name.replace("_", "x")
        minio.request("PUT", bucket)
        (self.folder / "token").write_text("the-pods-token")
        self.metadata, url = self.issuer()
        self.env |= {
            "AWS_ENDPOINT_URL": minio.endpoint(),
            "AWS_METADATA_ENDPOINT": url,
            "TRAINMETER_STORE": f"s3://{bucket}",
        }

    def issuer(self, tls=None):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Issuer)
        server.requests = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return server.requests, f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def assert_a_run_is_stored(self):
        self.trainmeter("run", "--", "true")
        self.assertEqual(self.only_run()["status"], "succeeded")

    def test_the_metadata_service_is_asked_only_with_the_flag(self):
        self.assert_one_warning(self.trainmeter("run", "--", "true").stderr, "no S3 credentials")
        self.assertIn(b"--instance-credentials", self.trainmeter("list", code=1).stderr)
        self.assertEqual(self.metadata, [])
        self.trainmeter("run", "--instance-credentials", "--run-id", "it", "--", "true")
        self.assertIn(b"succeeded", self.trainmeter("show", "it", "--instance-credentials").stdout)
        self.assertIn("/latest/meta-data/iam/security-credentials/role None", self.metadata)

    def test_eks_pod_identity(self):
        requests, url = self.issuer()
        self.env |= {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/role",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "token",
        }
        self.assert_a_run_is_stored()
        self.assertEqual((set(requests), self.metadata), ({"/role the-pods-token"}, []))

    @tier("s3", OPENSSL, "openssl")
    def test_irsa(self):
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
        self.call(
            OPENSSL,
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-subj",
            "/CN=sts",
            *extensions,
            "-keyout",
            "key",
            "-out",
            "cert",
        )
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.folder / "cert", self.folder / "key")
        requests, url = self.issuer(tls)
        self.env |= {
            "AWS_WEB_IDENTITY_TOKEN_FILE": "token",
            "AWS_ROLE_ARN": "a-role",
            "AWS_ENDPOINT_URL_STS": url,
            "SSL_CERT_FILE": "cert",
        }
        self.assert_a_run_is_stored()
        self.assertIn("WebIdentityToken=the-pods-token", requests[0])
        self.assertEqual(self.metadata, [])
