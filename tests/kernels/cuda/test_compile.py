"""NVRTC, the compiler that CuPy uses, needs no GPU."""

import re
import sys

import pytest

from fox_kernels.cuda import source
from fox_kernels.state import (
    FANOUT,
    LARGEST,
    LOOKAHEAD,
    PADDING,
    SMALLEST,
    UNRANKED,
    Counter,
    Gauge,
)

# What CuPy adds to a RawModule's options.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
USAGE = re.compile(
    r"Function properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores, "
    r"(\d+) bytes spill loads"
)


@pytest.fixture(scope="module")
def nvrtc():
    if sys.platform != "linux":
        pytest.skip("the dev extra installs NVRTC only on Linux")
    from cuda.bindings import nvrtc

    return nvrtc


def compile_for(nvrtc, architecture, code):
    """Returns the compiler's log, and each function's bytes of stack frame and of spills."""
    if architecture == "newest":
        architecture = max(nvrtc.nvrtcGetSupportedArchs()[1])
    options = [*source.OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # A cached result comes without the register report.
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    usage = {name: tuple(map(int, sizes)) for name, *sizes in USAGE.findall(log.decode())}
    return log.decode(), usage


@pytest.mark.parametrize("architecture", [75, 80, 90, "newest"])
@pytest.mark.parametrize("file", source.files())
def test_every_kernel_compiles_without_warnings_spills_or_a_stack(nvrtc, file, architecture):
    log, usage = compile_for(nvrtc, architecture, source.text(file))
    assert "warning" not in log.lower()
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == set(source.signatures(file))
    assert usage.keys() >= source.signatures(file).keys()
    assert usage == dict.fromkeys(usage, (0, 0, 0))


def test_a_spill_would_be_seen(nvrtc):
    greedy = """
    extern "C" __global__ void __launch_bounds__(1024, 2) reverse(float* x) {
        float held[48];
        #pragma unroll
        for (int i = 0; i < 48; ++i) held[i] = x[i];
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < 48; ++i) x[47 - i] = held[i];
    }"""
    _, usage = compile_for(nvrtc, 90, greedy)
    assert usage["reverse"][1] > 0


@pytest.mark.parametrize("python", [Counter, Gauge])
def test_the_kernels_number_the_state_as_python_does(python):
    body = re.search(rf"enum {python.__name__} {{(.*?)}}", source.text("state.cuh"), re.DOTALL)[1]
    assert dict(enumerate(re.findall(r"\w+", body))) == {each.value: each.name for each in python}


def test_the_kernels_share_pythons_constants():
    found = dict(re.findall(r"constexpr (?:int|double) (\w+) = (.+);", source.text("state.cuh")))
    expected = {"FANOUT": FANOUT, "UNRANKED": UNRANKED, "SMALLEST": SMALLEST, "LARGEST": LARGEST}
    expected |= {"LOOKAHEAD": LOOKAHEAD, "PADDING": PADDING}
    assert {name: float(found[name]) for name in expected} == expected


def test_the_text_that_cupy_caches_by_holds_every_header():
    for file in source.files():
        assert "#include" not in source.text(file)
        assert source.text(file).isascii()  # CuPy writes it out in the locale's encoding.
