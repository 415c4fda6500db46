#!/usr/bin/env python3
"""Assembles the two images from built binaries, with no registry and no daemon.

Each is written as a folder, and as a tar that is both an OCI layout and an archive for `docker load`.
It needs rustc, a glibc machine with ldd and strip, and the machine's CA bundle.
"""

import argparse
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
PROGRAMS = {"trainmeter-agent": "trainmeter-agent", "trainmeter-collector": "trainmeter"}
USER = "65532:65532"
CA_BUNDLES = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"]
# The driver's NVML links these, and they must come from the same glibc as our libc.
FOR_NVML = ["libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6"]
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def libraries(binary: Path) -> dict[str, Path]:
    listed = subprocess.run(["ldd", binary], check=True, capture_output=True, text=True).stdout
    found = {name or "ld.so": Path(path) for name, path in re.findall(r"(?m)^\s*(?:(\S+) => )?(/\S+)", listed)}
    return found | {name: found["libc.so.6"].with_name(name) for name in FOR_NVML}


def lay_out(root: Path, binary: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    for folder in ("trainmeter/lib", "etc/ssl/certs"):
        (root / folder).mkdir(parents=True)
    static = ["--edition=2024", "-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Ctarget-feature=+crt-static"]
    front = root / "trainmeter" / binary.name
    subprocess.run(["rustc", *static, PROJECT / "images/front/src/main.rs", "-o", front], check=True)
    subprocess.run(["strip", binary, "-o", root / "trainmeter/lib" / binary.name], check=True)
    for name, path in libraries(binary).items():
        shutil.copyfile(path, root / "trainmeter/lib" / name)
        (root / "trainmeter/lib" / name).chmod(0o755)
    shutil.copyfile(next(path for path in CA_BUNDLES if Path(path).exists()), root / CA_BUNDLES[0][1:])


def layer(root: Path) -> bytes:
    """The same files always give the same bytes."""

    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mode = 0o755 if member.mode & 0o100 else 0o644
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return member

    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name, filter=plain)
    return content.getvalue()


def image_files(root: Path, name: str, settings: dict[str, object]) -> dict[str, bytes]:
    """The files of an OCI layout with one image of one layer."""
    files: dict[str, bytes] = {}

    def blob(kind: str, content: bytes) -> dict[str, object]:
        digest = hashlib.sha256(content).hexdigest()
        files[f"blobs/sha256/{digest}"] = content
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    only_layer = blob("layer.v1.tar", layer(root))
    rootfs = {"type": "layers", "diff_ids": [only_layer["digest"]]}
    machine = {"os": "linux", "architecture": ARCHITECTURES[platform.machine()]}
    config = blob("config.v1+json", json.dumps({**machine, "config": settings, "rootfs": rootfs}).encode())
    layer_path, config_path = files
    described = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json"}
    manifest = blob("manifest.v1+json", json.dumps({**described, "config": config, "layers": [only_layer]}).encode())
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rpartition(":")[2]}
    indexes = {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": {"schemaVersion": 2, "manifests": [{**manifest, "annotations": names}]},
        "manifest.json": [{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}],
    }
    return files | {path: json.dumps(index).encode() for path, index in indexes.items()}


def write_tar(path: Path, files: dict[str, bytes]) -> None:
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def main() -> None:
    version = re.findall(r'(?m)^version = "(.*)"', (PROJECT / "Cargo.toml").read_text())[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, default=PROJECT / "target/release", help="default: target/release")
    parser.add_argument("--out", type=Path, default=PROJECT / "target/images", help="default: target/images")
    parser.add_argument("--registry", default="localhost", help="the start of each image's name; default: localhost")
    parser.add_argument("--tag", default=version, help=f"default: {version}")
    flags = parser.parse_args()
    for image, program in PROGRAMS.items():
        if not (flags.binaries / program).is_file():
            parser.error(f"there is no {flags.binaries / program}; run `cargo build --release` first")
        name, root = f"{flags.registry}/{image}:{flags.tag}", flags.out / image
        lay_out(root, flags.binaries / program)
        settings: dict[str, object] = {
            "User": USER,
            "Entrypoint": [f"/trainmeter/{program}"],
            "Env": ["PATH=/trainmeter"],
        }
        write_tar(flags.out / f"{image}.tar", image_files(root, name, settings))
        print(name, flags.out / f"{image}.tar")


if __name__ == "__main__":
    main()
