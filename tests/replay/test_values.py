import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from fox_agent.errors import Refusal
from fox_agent.replay import PrioritizedReplay
from fox_agent.replay.transitions import TransitionReplay
from tests.kernels.lazy_tensors import LAZY_TENSORS, zeros
from tests.replay.contract import OFF, filled

TOO_MUCH = [
    (np.float16, np.float32([1e5])),
    (np.float16, [70_000]),
    (np.float32, [1e40]),
    (np.float32, np.float64([-1e40])),
    (np.uint8, np.int8([-1])),
    (np.int8, np.uint8([200])),
    (np.uint64, [-1]),
    (np.int64, np.uint64([2**63])),
    (np.int32, [0.5]),
    (np.int32, [np.nan]),
    (np.bool_, [2]),
]


@pytest.mark.parametrize(("dtype", "value"), TOO_MUCH)
def test_a_value_that_its_field_cannot_hold_is_refused(dtype, value):
    one, replay, steps = np.ones(1, dtype), PrioritizedReplay(4), TransitionReplay(8)
    replay.add(x=one)
    steps.add({"o": one}, one, [0], {"o": one}, [0], [0])
    for call in (
        lambda: replay.add(x=value),
        lambda: replay.add(x=torch.from_numpy(np.asarray(value))),
        lambda: steps.add({"o": one}, one, [0], {"o": value}, [0], [0]),
        lambda: steps.add({"o": one}, value, [0], {"o": one}, [0], [0]),
    ):
        with pytest.raises(TypeError, match="cannot hold"):
            call()
    assert len(replay) == len(steps) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_dtypes_of_torchs_own_are_held_to_the_same_rule(dtype):
    replay = PrioritizedReplay(1)
    replay.add(x=torch.zeros(1, dtype=dtype))
    replay.add(x=[2.0])
    with pytest.raises(TypeError, match="cannot hold"):
        replay.add(x=[1e40])
    assert replay.sample(1).data["x"].tolist() == [2]


def test_a_first_python_float_must_fit_too_and_infinities_are_kept():
    replay = PrioritizedReplay(1)
    with pytest.raises(TypeError, match=r"cannot hold 1e\+40"):
        replay.add(x=[[1e40, 0.0]])
    replay.add(x=np.zeros((1, 2), np.float16))
    replay.add(x=[[-np.inf, 0.1]])
    assert replay.sample(1).data["x"].tolist() == [[-np.inf, np.float16(0.1)]]


def test_a_return_that_could_overflow_is_refused_and_fixes_no_fields():
    replay = TransitionReplay(8, n_steps=2)
    with pytest.raises(TypeError, match="Scale the rewards"):
        replay.add({"o": [0]}, [0], [3e38], {"o": [1]}, [0], [0])
    replay.add({"p": [0]}, [0], [2.0**120], {"p": [1]}, [1], [0])
    assert replay.sample(1).reward.tolist() == [2.0**120]


@pytest.mark.parametrize("kind", LAZY_TENSORS)
def test_a_tensor_that_only_stands_for_its_values_is_read_by_them(kind):
    tensor, values = LAZY_TENSORS[kind]()
    replay = PrioritizedReplay(6, min_priority=1, **OFF)
    first = replay.add(x=tensor, priorities=tensor)
    second = replay.add(x=tensor, priorities=[9] * len(values))
    replay.update_priorities(second, tensor)
    for ids in (first, second):
        assert replay.priorities(ids).tolist() == [abs(value) + 1 for value in values]
    batch = replay.sample(50)
    assert batch.data["x"].tolist() == [(2 * values)[i] for i in batch.indices]


def test_ids_may_stand_for_their_values_too():
    replay = filled(None, 3, [1, 2, 3], min_priority=0)
    replay.update_priorities(zeros(3)[2:].long(), [7.0])
    replay.update_priorities(torch._neg_view(torch.tensor([-2])), [8.0])
    assert replay.priorities(range(3)).tolist() == [7, 2, 8]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "through",
    [
        lambda call, x: call(x.to("meta")),
        lambda call, x: call(FakeTensorMode().from_tensor(x)),
        lambda call, x: call(torch.nested.nested_tensor([x[:1], x[:2]])),
        lambda call, x: torch.vmap(call)(x[None]),
        lambda call, x: torch.func.grad(call)(x),
        lambda call, x: torch.func.functionalize(call)(x),
    ],
)
def test_a_tensor_without_values_is_refused(through):
    replay, ids = filled(None, 3, [1, 2, 3], min_priority=0), torch.arange(3)
    empty = PrioritizedReplay(3)
    for call in (
        lambda x: replay.update_priorities(ids, x),
        lambda x: replay.add(x=np.arange(3), priorities=x),
        lambda x: empty.add(x=x),
    ):
        with pytest.raises(Refusal, match="tensor"):
            through(call, torch.ones(3))
    assert replay.priorities(ids).tolist() == [1, 2, 3]
