#!/usr/bin/env python3
"""Assembles the two images from built binaries, with no registry and no daemon.

Each is written as a tar that is both an OCI layout, with every architecture under one tag, and an archive for
`docker load`, with the first. That one is also left as a folder. It needs rustc, GCC and binutils for each
architecture, and the machine's CA bundle. It prints the commands that push the images.
"""

import argparse
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
PROGRAMS = {"trainmeter-agent": "trainmeter-agent", "trainmeter-collector": "trainmeter"}
USER = "65532:65532"
CA_BUNDLES = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"]
# The driver's NVML links these, and they must come from the same glibc as our libc.
FOR_NVML = ["libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6"]
# By the number in an ELF file's header.
MACHINES = {62: "x86_64", 183: "aarch64"}
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
OCI = "application/vnd.oci.image"

Files = dict[str, bytes]
Descriptor = dict[str, object]


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def machine_of(binary: Path) -> str:
    with binary.open("rb") as file:
        return MACHINES[int.from_bytes(file.read(20)[18:], "little")]


def tool(name: str, binary: Path) -> str:
    machine = machine_of(binary)
    return name if machine == platform.machine() else f"{machine}-linux-gnu-{name}"


def libraries(binary: Path) -> dict[str, Path]:
    """Those that it was linked with, and its loader."""
    told = output("readelf", "--wide", "--dynamic", "--program-headers", binary)
    (loader,) = re.findall(r"/(ld-linux[^/\]]*)\]", told)
    names = {name: name for name in [*re.findall(r"NEEDED.*\[(.*)\]", told), *FOR_NVML] if name != loader}
    return {
        name: Path(output(tool("gcc", binary), f"-print-file-name={file}").strip())
        for name, file in {**names, "ld.so": loader}.items()
    }


def lay_out(root: Path, binary: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    for folder in ("trainmeter/lib", "etc/ssl/certs"):
        (root / folder).mkdir(parents=True)
    static = ["--edition=2024", "-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Ctarget-feature=+crt-static"]
    front = root / "trainmeter" / binary.name
    target = [f"--target={machine_of(binary)}-unknown-linux-gnu", f"-Clinker={tool('gcc', binary)}"]
    output(os.environ.get("RUSTC", "rustc"), *static, *target, PROJECT / "images/front/src/main.rs", "-o", front)
    output(tool("strip", binary), binary, "-o", root / "trainmeter/lib" / binary.name)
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


def add_blob(files: Files, kind: str, content: bytes) -> Descriptor:
    digest = hashlib.sha256(content).hexdigest()
    files[f"blobs/sha256/{digest}"] = content
    return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}


def add_document(files: Files, kind: str, **fields: object) -> Descriptor:
    document = {"schemaVersion": 2, "mediaType": f"{OCI}.{kind}.v1+json", **fields}
    return add_blob(files, f"{kind}.v1+json", json.dumps(document).encode())


def image_files(roots: dict[str, Path], name: str, settings: Callable[[list[str]], object]) -> Files:
    """The files of an OCI layout with an image of one layer for each architecture.

    `settings` is given the architectures that are pushed together.
    """
    files: Files = {}
    layers = {architecture: add_blob(files, "layer.v1.tar", layer(root)) for architecture, root in roots.items()}

    def config(architecture: str, served: list[str]) -> Descriptor:
        rootfs = {"type": "layers", "diff_ids": [layers[architecture]["digest"]]}
        described = {"os": "linux", "architecture": architecture, "config": settings(served), "rootfs": rootfs}
        return add_blob(files, "config.v1+json", json.dumps(described).encode())

    def path(blob: Descriptor) -> str:
        return f"blobs/{blob['digest']}".replace(":", "/")

    manifests = [
        add_document(files, "manifest", config=config(architecture, list(roots)), layers=[only_layer])
        | {"platform": {"os": "linux", "architecture": architecture}}
        for architecture, only_layer in layers.items()
    ]
    top = add_document(files, "index", manifests=manifests) if len(manifests) > 1 else manifests[0]
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rpartition(":")[2]}
    first = next(iter(roots))
    indexes = {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": {"schemaVersion": 2, "manifests": [{**top, "annotations": names}]},
        "manifest.json": [
            {"Config": path(config(first, [first])), "RepoTags": [name], "Layers": [path(layers[first])]}
        ],
    }
    return files | {path: json.dumps(index).encode() for path, index in indexes.items()}


def settings_of(program: str, served: list[str]) -> object:
    # The webhook leaves a pod alone that may run on any other.
    variables = ["PATH=/trainmeter", f"TRAINMETER_ARCHITECTURES={','.join(served)}"]
    return {"User": USER, "Entrypoint": [f"/trainmeter/{program}"], "Env": variables}


def write_tar(path: Path, files: Files) -> None:
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def main() -> None:
    version = re.findall(r'(?m)^version = "(.*)"', (PROJECT / "Cargo.toml").read_text())[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--binaries",
        type=Path,
        nargs="+",
        default=[PROJECT / "target/release"],
        help="a folder for each architecture; default: target/release",
    )
    parser.add_argument("--out", type=Path, default=PROJECT / "target/images", help="default: target/images")
    parser.add_argument("--registry", default="localhost", help="the start of each image's name; default: localhost")
    parser.add_argument("--tag", default=version, help=f"default: {version}")
    flags = parser.parse_args()
    for image, program in PROGRAMS.items():
        name, roots = f"{flags.registry}/{image}:{flags.tag}", dict[str, Path]()
        for binary in (folder / program for folder in flags.binaries):
            if not binary.is_file():
                parser.error(f"there is no {binary}; build it with `cargo build --release` or release/build")
            architecture = ARCHITECTURES[machine_of(binary)]
            if architecture in roots:
                parser.error(f"two of the folders have binaries for {architecture}")
            roots[architecture] = flags.out / (f"{image}-{architecture}" if roots else image)
            lay_out(roots[architecture], binary)
        write_tar(flags.out / f"{image}.tar", image_files(roots, name, partial(settings_of, program)))
        print(f"skopeo copy --all oci-archive:{flags.out / image}.tar docker://{name}  # {', '.join(roots)}")


if __name__ == "__main__":
    main()
