"""Compiles CUDA source for the host. Results are kept under build/, named by what went into them."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
COMPILER = shutil.which("g++")

_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing", "-ffp-contract=off"]
# A card faults on a misaligned access, which the host would let through.
_KERNEL_FLAGS = ["-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_SANITIZER_FLAGS = {
    None: [],
    "address": ["-g1", "-fsanitize=address,bounds,shift,signed-integer-overflow"],
    "thread": ["-g1", "-fsanitize=thread"],
}


def runtime(sanitizer):
    flags = ["-O2", "-fcf-protection=none", *(["-DWATCH_RACES"] if sanitizer == "thread" else [])]
    return _compile((HERE / "runtime.cpp").read_text(), flags)


def kernels(code, names, sanitizer):
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    flags = [*_KERNEL_FLAGS, *_SANITIZER_FLAGS[sanitizer], "-fvisibility=hidden"]
    return _compile(f'#include "cuda.h"\n{code}\n{exports}', flags, link=runtime(sanitizer))


def sanitizer_library(sanitizer):
    """The runtime that must be preloaded into Python, or None if the compiler has none."""
    name = {"address": "libasan.so", "thread": "libtsan.so"}[sanitizer]
    found = subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
    return found if os.path.isabs(found) else None


def _compile(code, flags, link=None):
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    digest = hashlib.sha256(repr((code, _FLAGS, flags, headers, link)).encode()).hexdigest()
    library = CACHE / f"{digest[:20]}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}.tmp")  # Test workers may build side by side.
    command = [COMPILER, *_FLAGS, *flags, f"-I{HERE}", "-xc++", "-", "-xnone", "-o", partial]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(
        command + ([link] if link else []),
        input=code,
        text=True,
        capture_output=True,
        env=environment,
    )
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr}")
    return partial.replace(library)
