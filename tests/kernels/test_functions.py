import pytest
import torch

import fox_kernels
from fox_kernels import reference
from tests.kernels import contract
from tests.kernels.lazy_tensors import LAZY_TENSORS


class TestReference(contract.SortContract, contract.ProjectContract):
    @pytest.fixture
    def backend(self):
        class Reference:
            device = torch.device("cpu")
            sort, sort_by_key = staticmethod(reference.sort), staticmethod(reference.sort_by_key)
            project = staticmethod(reference.project)

        return Reference


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]
)
def test_any_dtype_shape_or_stride_sorts(dtype):
    values = torch.tensor([[3, 0, 7], [1, 7, 2]], dtype=dtype).T
    assert fox_kernels.sort(values).tolist() == [0, 1, 2, 3, 7, 7]
    assert fox_kernels.sort(values).dtype == dtype
    keys, order = fox_kernels.sort_by_key(values[:, 1], torch.arange(3))
    assert (keys.tolist(), order.tolist()) == ([1, 2, 7], [0, 2, 1])


def test_empty_input_gives_empty_output():
    nothing, rows = torch.empty(0), torch.empty(0, 1, 3)
    assert fox_kernels.sort(nothing).shape == (0,)
    assert fox_kernels.sort_by_key(nothing, nothing)[1].shape == (0,)
    assert fox_kernels.project(torch.tensor([[0.0, 1.0]]), rows, rows).shape == (0, 1, 2)


def test_inputs_may_require_gradients():
    atoms = torch.tensor([[0.0, 4.0]], requires_grad=True)
    out = fox_kernels.project(atoms, torch.ones(1, 1, 1).double(), torch.ones(1, 1, 1))
    assert out.tolist() == [[[0.75, 0.25]]]
    assert fox_kernels.sort(-atoms).tolist() == [-4, 0]


@pytest.mark.parametrize("kind", LAZY_TENSORS)
def test_a_tensor_that_only_stands_for_its_values_is_read_by_them(kind):
    tensor, values = LAZY_TENSORS[kind]()
    atoms, probs = torch.tensor([[-9.0, 9.0]]), torch.ones(1, 1, len(values))
    assert fox_kernels.sort(tensor).tolist() == sorted(values)
    assert [part.tolist() for part in fox_kernels.sort_by_key(tensor, tensor)] == [
        sorted(values)
    ] * 2
    expected = fox_kernels.project(atoms, torch.tensor([[values]]), probs)
    assert fox_kernels.project(atoms, tensor[None, None], probs).equal(expected)


def test_tensors_without_memory_get_plain_torch():
    rows, atoms = torch.tensor([[2.0, 1.0], [0.0, 4.0]]), torch.tensor([[0.0, 4.0]])
    assert torch.vmap(fox_kernels.sort)(rows).tolist() == [[1, 2], [0, 4]]
    assert torch.func.functionalize(fox_kernels.sort)(rows).tolist() == [0, 1, 2, 4]
    assert torch.func.grad(lambda x: x @ fox_kernels.sort(x))(rows[0]).tolist() == [1, 2]
    project = torch.vmap(lambda x: fox_kernels.project(atoms, x[None, None], torch.ones(1, 1, 2)))
    assert project(rows).view(2, 2).tolist() == [[1.25, 0.75], [1, 1]]
    assert fox_kernels.sort(rows.to("meta")).is_meta


def test_a_device_without_kernels_keeps_replay_on_the_host():
    with pytest.warns(UserWarning, match='Replay stays on the host.*accelerator="cpu"'):
        assert fox_kernels.replay_device("meta") == torch.device("cpu")


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (fox_kernels.sort_by_key, [(3,), (4,)], "one length"),
        (fox_kernels.sort_by_key, [(2, 2), (2, 2)], "vectors"),
        (fox_kernels.project, [(1, 1), (2, 1, 3), (2, 1, 3)], "2 or more"),
        (fox_kernels.project, [(2, 5), (2, 1, 3), (2, 1, 3)], r"\(batch, 2, any\)"),
        (fox_kernels.project, [(1, 5), (2, 1, 3), (2, 1, 4)], "both"),
    ],
)
def test_wrong_shapes_are_named(function, shapes, message):
    with pytest.raises(ValueError, match=message):
        function(*map(torch.zeros, shapes))


def test_lists_and_mixed_devices_are_refused():
    with pytest.raises(TypeError, match="must be a tensor"):
        fox_kernels.sort([2.0, 1.0])
    with pytest.raises(ValueError, match="values on meta"):
        fox_kernels.sort_by_key(torch.zeros(2), torch.zeros(2, device="meta"))
