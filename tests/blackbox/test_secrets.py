"""No secret of the job's reaches the spool, the store or anything that is made from them."""

import json

from harness import BRIEF_FLUSH, NOWHERE, Case, python

KEY, PASSWORD = "9f8e7d6c5b4a39281706f5e4d3c2b1a0", "correct-horse-battery"
UNKNOWN = "hf_" + "aB3" * 12
VARIABLES = {"DB_PASS_PROD": PASSWORD, "ACME": "an innocent name", "NCCL_DEBUG": "INFO"}
JOB = python("""
    import json, os, sys, time
    key, password = sys.argv[2], os.environ["DB_PASS_PROD"]
    os.write(1, b"connecting with " + password[:9].encode())
    time.sleep(0.3)
    os.write(1, password[9:].encode() + b" now\\n")
    print("logged in as", "hf_" + "aB3" * 12, flush=True)
    for path in ("scores.json", "kept/output/args.json"):
        json.dump({"note": key, "accuracy": 0.5}, open(path, "w"))
    raise RuntimeError(f"Command {sys.argv} returned non-zero exit status 1")
""")
PACKER = python("""
    import bz2, gzip, io, lzma, os, tarfile, zipfile
    def zipped(data):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("first", "nothing")
            archive.writestr("second", data)
        return file.getvalue()
    def tarred(data):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
            member = tarfile.TarInfo("member")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        return file.getvalue()
    ways = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped, "tgz": tarred}
    ways["nested"] = lambda data: tarred(zipped(gzip.compress(data)))
    known, filler = os.environ["DB_PASS_PROD"].encode(), b"loss 0.5\\n" * 99
    for end, pack in ways.items():
        open(f"kept/output/clean.{end}", "wb").write(pack(filler))
        open(f"kept/output/known.{end}", "wb").write(pack(bytes((1 << 20) - 9) + known))
        open(f"kept/output/shape.{end}", "wb").write(pack(filler + b"hf_" + b"aB3" * 12))
    open("kept/output/cut.gz", "wb").write(gzip.compress(filler + known + b" " + os.urandom(999).hex().encode())[:-99])
    open("kept/output/bomb.bz2", "wb").write(bz2.compress(bytes(9 << 20)))
""")
FLAGS = ["--result-file", "scores.json", "--collect", "kept"]


class Secrets(Case):
    def assert_has_none(self, content, where):
        for secret in (KEY, PASSWORD[9:], PASSWORD[:9], UNKNOWN, VARIABLES["ACME"]):
            self.assertNotIn(secret.encode(), content, where)

    def test_what_the_job_prints_and_writes_is_cleaned_and_its_terminal_is_not(self):
        self.trainmeter("run", "--run-id", "base", "--", "true")
        result = self.measure([*JOB, "--api-key", KEY], *FLAGS, env=VARIABLES, code=1)
        self.assertEqual(self.last.stdout.decode(), f"connecting with {PASSWORD} now\nlogged in as {UNKNOWN}\n")
        self.assertIn(b"connecting with", self.stored("it/output/worker-0.log"))
        self.assertEqual(result["metrics"]["accuracy"], 0.5)
        for path in filter(lambda path: path.is_file(), self.store.rglob("*")):
            self.assert_has_none(path.read_bytes(), path)
        said = self.trainmeter("compare", "base", "it", "--format", "markdown", code=4).stdout
        self.assert_has_none(said, "the comparison")
        stored = self.stored("it/config/software.json").decode()
        self.assertRegex(stored, r'(?s)"ACME": "\[redacted\]".*"NCCL_DEBUG": "INFO"')

    def test_an_escaped_secret_and_one_in_a_table_are_cleaned(self):
        job = python("""
            import json, os
            secret = os.environ["DB_PASSWORD"]
            print(json.dumps([secret]), secret.encode())
            print("| password | Tr0ub4dorHorse9 |\\n│ api_key  │ Tr0ub4dorHorse9 │\\n| token | accuracy |")
            json.dump({"cfg": secret}, open("kept/result/r.json", "w"))
        """)
        result = self.measure(job, "--collect", "kept", env={"DB_PASSWORD": "Zk9päW7q2Lm"})
        output = self.stored("it/output/worker-0.log")
        self.assertEqual(result["metrics"], {"cfg": "[redacted]"})
        self.assertEqual([word in output for word in (b"W7q2Lm", b"Horse9", b"accuracy")], [False, False, True])

    def test_a_binary_file_with_a_secret_is_named_and_not_kept_broken(self):
        job = ["sh", "-c", r'printf "\0%s" "$DB_PASS_PROD" > kept/output/args.bin']
        self.measure(job, "--collect", "kept", env=VARIABLES)
        self.assert_one_warning(self.last.stderr, "holding a secret inside: output/args.bin")
        self.assertEqual(list(self.store.rglob("args.bin")), [])

    def test_packed_files_are_searched_and_only_the_clean_ones_kept(self):
        result = self.measure(PACKER, "--collect", "kept", env=VARIABLES)
        kept = {path.name: path.read_bytes() for path in self.store.glob("it/output/**/*.*") if path.suffix != ".log"}
        self.assertEqual(kept, {path.name: path.read_bytes() for path in self.folder.glob("kept/output/clean.*")})
        self.assertEqual(len(kept), 6)
        secret, unsearchable = (gap["reason"] for gap in result["completeness"]["gaps"])
        self.assertRegex(secret, r"holding a secret inside: (output/(known|shape|cut)\.\w+(, |$)){13}")
        self.assertRegex(unsearchable, "no secret could be found in it: output/bomb.bz2$")

    def test_the_spool_has_none_also_with_no_output(self):
        for flags in ([], ["--no-output"]):
            unstored = ["run", "--collector", NOWHERE, BRIEF_FLUSH, "--spool", "spool", *FLAGS, *flags]
            self.trainmeter(*unstored, "--", *JOB, "--api-key", KEY, env=VARIABLES, code=1)
        spooled = b"".join(path.read_bytes() for path in self.folder.glob("spool/*/*.spool-v1"))
        self.assertIn(b"logged in as", spooled)
        self.assert_has_none(spooled, "the spool")

    def test_a_saved_log_and_an_attached_file_are_cleaned_too(self):
        log = f"train.py --api-key {KEY}\nusing {UNKNOWN}\n".encode()
        self.trainmeter("parse", "-", "--store", self.store, "--run-id", "it", input=log)
        self.trainmeter("attach", "it", "-", input=json.dumps({"api_key": KEY, "f1": 1}).encode())
        self.assertEqual(self.result()["metrics"]["f1"], 1)
        for path in filter(lambda path: path.is_file(), self.store.rglob("*")):
            self.assert_has_none(path.read_bytes(), path)
