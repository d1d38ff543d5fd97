import pytest
import torch

from potluck import State, Weights


def weights(w, count):
    return Weights({"w": torch.tensor(w), "count": torch.tensor(count)}, ["count"])


def values(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def test_arithmetic_makes_new_tensors():
    a, b = weights([1.0, 2.0], 4), weights([0.5, 4.0], 2)
    assert values(a + b) == {"w": [1.5, 6], "count": 6}
    assert values(a - b) == {"w": [0.5, -2], "count": 2}
    assert values(2 * a) == values(a * 2) == values(a / 0.5) == {"w": [2, 4], "count": 8}
    assert values(a) == {"w": [1, 2], "count": 4}


def test_a_counter_plus_a_mean_change_is_rounded_and_stays_an_integer():
    total = weights([1.0], 4) + weights([1.0], 1.7)
    assert (total["count"].item(), total["count"].dtype) == (6, torch.int64)


def test_parameters_and_buffers_come_apart_and_together():
    whole = weights([1.0], 4)
    assert (list(whole.parameters), list(whole.buffers)) == (["w"], ["count"])
    joined = whole.parameters | whole.buffers
    assert (values(joined), joined.buffer_names) == (values(whole), {"count"})


@pytest.mark.parametrize(
    ("before", "after", "dtype"),
    [
        ([True, False], [False, True], torch.bool),
        ([200, 3], [3, 200], torch.uint8),
        ([-torch.inf, 1], [-torch.inf, 2], torch.float32),
    ],
)
def test_a_buffer_plus_its_change_is_the_changed_buffer(before, after, dtype):
    old, new = (Weights({"b": torch.tensor(side, dtype=dtype)}, ["b"]) for side in (before, after))
    mean_change = (new - old).map(torch.Tensor.double)
    torch.testing.assert_close((old + mean_change)["b"], new["b"])


def test_weights_of_different_models_do_not_mix():
    with pytest.raises(ValueError, match="count"):
        weights([1.0], 4) - weights([1.0], 4).parameters


def test_a_state_is_replaced_and_never_changed():
    state = State(weights([1.0], 4), velocity=1)
    assert (state.replace(velocity=2).velocity, state.velocity) == (2, 1)
    with pytest.raises(AttributeError, match=r"state.replace\(velocity="):
        state.velocity = 3
    with pytest.raises(AttributeError, match=r"Strategy\.start"):
        _ = state.momentum
    with pytest.raises(TypeError, match=r"no 'weight'\. Did you mean 'weights'"):
        state.replace(weight=state.weights)


def test_a_change_can_be_reversed():
    change = weights([1.0, -2.0], 4)
    assert [tensor.tolist() for tensor in (-change).values()] == [[-1, 2], -4]
