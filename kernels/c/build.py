"""Compile the C sources on first use, and cache the library."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
# Results repeat bit for bit only if the compiler does not fuse arithmetic by itself.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
AVX2 = ("-mavx2", "-mfma", "-mf16c")
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
LINK_FLAGS = ("-shared", "-Wl,-Bsymbolic") if platform.system() == "Linux" else ("-shared",)


class BuildError(RuntimeError):
    """The C kernels cannot be built or loaded here."""


def cpu_flags() -> tuple[str, ...]:
    """Return the compiler flags for this processor. With none, the portable code is built."""
    return {"AVX2": AVX2, "AVX512": AVX512}.get(torch.backends.cpu.get_cpu_capability(), ())


def load_library() -> ctypes.CDLL:
    """Load the kernels, and compile them first unless they are cached. Raises BuildError."""
    compiler = tuple(shlex.split(os.environ.get("CC", "")) or ["cc"])
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    flags = (*FLAGS, "-fPIC", "-pthread", *cpu_flags())
    return _load(compiler, flags, Path(cache, "kvspan"))


@functools.cache
def _load(compiler: tuple[str, ...], flags: tuple[str, ...], cache: Path) -> ctypes.CDLL:
    # Machines that share a home folder may differ in any of these.
    toolchain = (compiler, _run(*compiler, "--version"), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((toolchain, flags, LINK_FLAGS)).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:20]}.so"
    command = (*compiler, *flags)

    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(cache / name))
    with contextlib.suppress(OSError):
        return _build(command, cache / name)
    # The cache is read-only or noexec. A temporary folder will do, as a loaded library outlives
    # its file.
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _build(command, Path(folder, name))
    except OSError as error:
        raise BuildError(f"cannot load the C kernels: {error}") from error


def _build(command: tuple[str, ...], library: Path) -> ctypes.CDLL:
    """Build and load the library. Of processes that start together, only one compiles."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("build.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(library))
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            temporary = os.path.join(folder, library.name)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                compile_one = functools.partial(_compile, command, folder)
                objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.c"))))
            _run(*command, *LINK_FLAGS, *objects, "-o", temporary, "-lm")
            os.replace(temporary, library)
    return ctypes.CDLL(str(library))


def _compile(command: tuple[str, ...], folder: str, source: Path) -> str:
    object_file = os.path.join(folder, f"{source.stem}.o")
    _run(*command, "-c", str(source), "-o", object_file)
    return object_file


def _run(*command: str) -> str:
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"cannot run the C compiler {command[0]!r} ({error.strerror}); "
            "install gcc or clang, or name one in CC"
        ) from error
    if process.returncode:
        raise BuildError(
            f"{command[0]} failed with status {process.returncode}: {process.stderr.strip()[:2000]}"
        )
    return process.stdout
