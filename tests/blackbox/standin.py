"""Builds the stand-in NVML, and puts it where the loader looks first."""

import functools
import os
import subprocess
import threading
from pathlib import Path

from harness import BINARIES, ROOT


@functools.cache
def library_folder(old_driver):
    folder = BINARIES / ("standin-nvml-old" if old_driver else "standin-nvml")
    source, library = ROOT / "tests/nvml/standin.c", folder / "libnvidia-ml.so.1"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(exist_ok=True)
        flags = ["-shared", "-fPIC", "-w", *(["-DOLD_DRIVER"] if old_driver else [])]
        # Other tests may be loading it.
        built = folder / f"{os.getpid()}-{threading.get_ident()}.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", built, source], check=True)
        built.replace(library)
    return str(folder)


def gpus(settings="", visible=None, old_driver=False):
    """The environment of a machine with these GPUs; standin.c lists the settings."""
    return {"LD_LIBRARY_PATH": library_folder(old_driver), "NVML_STANDIN": settings, "CUDA_VISIBLE_DEVICES": visible}


def uuid(index):
    return f"GPU-{index:08}-0000-0000-0000-000000000000"


def skewed_clock(folder, ahead_s):
    """The environment of a machine whose wall clock is ahead.

    The recorder gets no LD_PRELOAD, so the clock takes the name of a library that all Rust programs load, and passes
    that one's functions on.
    """
    folder, cc = folder / "skewed-clock", os.environ.get("CC", "cc")
    if not folder.exists():
        folder.mkdir()
        real = subprocess.run([cc, "-print-file-name=libgcc_s.so.1"], check=True, capture_output=True, text=True)
        renamed = folder / "libgcc_r.so.1"
        renamed.write_bytes(Path(real.stdout.strip()).read_bytes().replace(b"libgcc_s.so.1", b"libgcc_r.so.1"))
        sources = [ROOT / "tests/fixtures/skewed_clock.c", "-Wl,--no-as-needed", renamed]
        subprocess.run([cc, "-shared", "-fPIC", "-o", folder / "libgcc_s.so.1", *sources], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(folder / "libgcc_s.so.1"), "CLOCK_AHEAD_S": str(ahead_s)}
