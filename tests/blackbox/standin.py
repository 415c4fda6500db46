"""Builds the stand-in NVML, and puts it where the loader looks first."""

import functools
import os
import subprocess

from harness import BINARIES, ROOT


@functools.cache
def library_folder(old_driver):
    folder = BINARIES / ("standin-nvml-old" if old_driver else "standin-nvml")
    folder.mkdir(exist_ok=True)
    # The NFS tier's machine cannot write here, and finds it built.
    if not os.access(folder, os.W_OK):
        return str(folder)
    flags = ["-shared", "-fPIC", "-w", *(["-DOLD_DRIVER"] if old_driver else [])]
    output = ["-o", folder / "libnvidia-ml.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *output, ROOT / "tests/nvml/standin.c"], check=True)
    return str(folder)


def gpus(settings="", visible=None, old_driver=False):
    """The environment of a machine with these GPUs; standin.c lists the settings."""
    return {"LD_LIBRARY_PATH": library_folder(old_driver), "NVML_STANDIN": settings, "CUDA_VISIBLE_DEVICES": visible}


def uuid(index):
    return f"GPU-{index:08}-0000-0000-0000-000000000000"
