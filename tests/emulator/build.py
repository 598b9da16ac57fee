"""Compiles CUDA source for the host, into build/, under a name that says what went in."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
COMPILER = shutil.which("g++")

_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing", "-ffp-contract=off"]
# A GPU faults on a misaligned access, which the host would let through.
_SANITIZER_FLAGS = {
    None: ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"],
    "address": ["-g1", "-fsanitize=address,alignment,shift,signed-integer-overflow"],
    "thread": ["-g1", "-fsanitize=thread"],
}


def runtime(sanitizer):
    flags = ["-O2", "-fcf-protection=none", *(["-DWATCH_RACES"] if sanitizer == "thread" else [])]
    return _compile((HERE / "runtime.cpp").read_text(), flags)


def kernels(code, names, sanitizer):
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    flags = ["-O1", *_SANITIZER_FLAGS[sanitizer], "-fvisibility=hidden"]
    return _compile(f'#include "cuda.h"\n{code}\n{exports}', flags, link=runtime(sanitizer))


def library(name):
    """The path of one of the compiler's runtimes, for preloading into Python."""
    file = {"address": "libasan.so", "thread": "libtsan.so", "c++": "libstdc++.so"}[name]
    found = subprocess.check_output([COMPILER, f"-print-file-name={file}"], text=True).strip()
    assert os.path.isabs(found), f"g++ has no {file}"
    return found


def _compile(code, flags, link=None):
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    digest = hashlib.sha256(repr((code, _FLAGS, flags, headers, link)).encode()).hexdigest()
    built = CACHE / f"{digest[:20]}.so"
    if built.exists():
        return built
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = built.with_suffix(f".{os.getpid()}.tmp")  # Test workers may build side by side.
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
    return partial.replace(built)
