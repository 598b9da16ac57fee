import copy
import struct
from unittest import mock

import numpy as np
import pytest
import torch

from fox_kernels.cuda import driver, source
from fox_kernels.cuda.launch import Kernel, Struct

CODE = """
constexpr int THREADS = 64;
constexpr int SIDES = 3;
struct Box {
    const float* data;  // a comment; with a semicolon
    double scale;
    i64 sides[SIDES];
};
extern "C" __global__ void __launch_bounds__(THREADS)
fill(float* __restrict__ out, i64 count, double value, OPTIONAL const void* mask) {}
extern "C" __global__ void __launch_bounds__(THREADS, 2) boxed(Box box, int* out) {}
extern "C" __global__ void __launch_bounds__(THREADS) narrow(float* out, float value) {}
"""
FILE = "launch_example.cu"


@pytest.fixture(autouse=True)
def launched():
    with (
        mock.patch.object(source, "text", return_value=CODE),
        mock.patch.object(driver, "launch") as launch,
    ):
        yield launch


def test_arguments_reach_cupy_as_addresses_and_eight_byte_scalars(launched):
    out = torch.zeros(8)[2:]
    Kernel(FILE, "fill")(3, out, 6, 0.5, None)
    launched.assert_called_once_with(FILE, "fill", -1, 3, 64, [out.data_ptr(), 6, 0.5, 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(2), 2, 0.5), TypeError, r"takes 4 arguments \(out, count, value, mask\)"),
        ((torch.zeros(2), 2, 0.5, None, None), TypeError, "got 5"),
        ((torch.zeros(2).double(), 2, 0.5, None), TypeError, "out must be a torch.float32 tensor"),
        ((np.zeros(2, np.float32), 2, 0.5, None), TypeError, "out must be"),
        ((None, 2, 0.5, None), TypeError, "out must be"),
        ((torch.zeros(4)[::2], 2, 0.5, None), ValueError, "out must be contiguous"),
        ((torch.zeros(2), 2.0, 0.5, None), TypeError, "count must be an int"),
        ((torch.zeros(2), True, 0.5, None), TypeError, "count must be an int"),
        ((torch.zeros(2), np.int32(2), 0.5, None), TypeError, "count must be an int"),
        ((torch.zeros(2), 2**63, 0.5, None), TypeError, "count must be an int"),
        ((torch.zeros(2), 2, 1, None), TypeError, "value must be a float"),
        ((torch.zeros(2), 2, np.float32(1), None), TypeError, "value must be a float"),
        ((torch.zeros(2), 2, 0.5, 1234), TypeError, "mask must be a tensor"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_launch(launched, arguments, error, message):
    with pytest.raises(error, match=message):
        Kernel(FILE, "fill")(1, *arguments)
    launched.assert_not_called()


def test_tensors_on_two_devices_are_refused():
    class OnGpu(torch.Tensor):
        def get_device(self):
            return 0

    with pytest.raises(ValueError, match="one device"):
        Kernel(FILE, "fill")(1, torch.zeros(2), 2, 0.5, torch.zeros(2).as_subclass(OnGpu))
    box = Struct(FILE, "Box")(data=torch.zeros(2).as_subclass(OnGpu), scale=1.0, sides=[])
    with pytest.raises(ValueError, match="one device"):
        Kernel(FILE, "boxed")(1, box, torch.zeros(2, dtype=torch.int32))


def test_an_empty_grid_is_not_launched_and_an_impossible_one_is_refused(launched):
    Kernel(FILE, "fill")(0, torch.zeros(0), 0, 0.5, None)
    for blocks in (-1, 2**31):
        with pytest.raises(ValueError, match="cannot launch"):
            Kernel(FILE, "fill")(blocks, torch.zeros(1), 1, 0.5, None)
    launched.assert_not_called()


def test_a_kernel_may_not_declare_a_scalar_that_cupy_would_widen():
    with pytest.raises(TypeError, match="declare value as i64 or double"):
        Kernel(FILE, "narrow")


def test_a_struct_is_passed_by_value_in_the_order_of_its_declaration(launched):
    data = torch.zeros(2)
    box = Struct(FILE, "Box")(sides=[7, -8], scale=0.25, data=data)
    Kernel(FILE, "boxed")(1, box, torch.zeros(2, dtype=torch.int32))
    passed = launched.call_args.args[-1][0]
    assert passed.size == 1
    assert passed.tobytes() == struct.pack("=qdqqq", data.data_ptr(), 0.25, 7, -8, 0)


def test_a_struct_is_checked_like_a_signature():
    box, good = Struct(FILE, "Box"), {"data": torch.zeros(2), "scale": 1.0, "sides": [1]}
    with pytest.raises(TypeError, match="has the members"):
        box(data=torch.zeros(2))
    with pytest.raises(TypeError, match="data must be"):
        box(**good | {"data": torch.zeros(2).long()})
    with pytest.raises(ValueError, match="at most 3"):
        box(**good | {"sides": [1, 2, 3, 4]})
    with pytest.raises(TypeError, match="box must be a packed Box"):
        Kernel(FILE, "boxed")(1, good, torch.zeros(2, dtype=torch.int32))
    with pytest.raises(TypeError, match="raw addresses"):
        copy.deepcopy(box(**good))
