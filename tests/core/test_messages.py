import json
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from potluck import Weights
from potluck.core import messages


def test_a_message_comes_back_as_it_was_saved(tmp_path):
    shared = torch.arange(6.0).reshape(2, 3)
    tensors = [shared, shared, shared.T, torch.zeros(0), torch.tensor(True), shared.bfloat16()]
    lookalikes = {"tensor": 0, "weights": {"buffers": []}, "map": [None, "é", 2**70, 0.1, False]}
    weights = Weights({"w": shared[0], "n": torch.tensor(3)}, ["n"])
    messages.save([tensors, lookalikes, weights], tmp_path / "m")
    found = messages.load(tmp_path / "m")

    torch.testing.assert_close(found[0], tensors, rtol=0, atol=0)
    assert found[1] == lookalikes
    torch.testing.assert_close(dict(found[2]), dict(weights), rtol=0, atol=0)
    assert found[2].buffer_names == {"n"}


@pytest.mark.parametrize("value", [{1: 2}, {"a"}, b"bytes", Path(), print, torch.nn.ReLU()])
def test_code_and_other_objects_cannot_travel(value):
    with pytest.raises(TypeError, match="A message holds"):
        messages.pack({"inner": [value]})


def test_size_counts_tensors_in_their_own_type():
    assert messages.size({"a": torch.zeros(10).bfloat16(), "b": [torch.zeros(3), 1, "abc"]}) == 43


def test_size_counts_the_values_of_nested_dicts():
    columns = {"age": {"count": 3, "sum": 1.5}, "ward": {"common": {"a": 2}, "unit": "kg"}, "x": {}}
    assert messages.size(columns) == 3 * 8 + 2


@pytest.mark.parametrize("outline", [None, "{", {"tensor": 5}, {"other": 1}, {"weights": 1}])
def test_a_file_with_a_wrong_outline_is_damaged(tmp_path, outline):
    text = outline if isinstance(outline, str) else json.dumps(outline)
    save_file({"0": torch.ones(1)}, tmp_path / "m", outline and {"outline": text})
    with pytest.raises(messages.DamagedMessage):
        messages.load(tmp_path / "m")


def test_a_file_cut_short_is_damaged(tmp_path):
    messages.save(torch.ones(100), path := tmp_path / "m")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(messages.DamagedMessage):
        messages.load(path)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_one_value_that_is_not_finite_is_found_anywhere(bad):
    tensor = torch.tensor([1.0, bad])
    for message in (bad, tensor, {"a": [0, tensor]}, Weights({"w": tensor})):
        assert not messages.is_finite(message)


def test_finite_values_whose_sum_overflows_are_finite():
    large = torch.full((4,), 60_000, dtype=torch.float16)
    assert messages.is_finite([large, torch.empty(0), torch.tensor([True]), None, "nan", 10**400])


def test_a_type_that_cannot_be_summed_is_still_checked():
    assert messages.is_finite(torch.ones(2).to(torch.float8_e5m2))
    assert not messages.is_finite(torch.tensor([1, torch.inf]).to(torch.float8_e5m2))


def test_a_tensors_bytes_do_not_depend_on_its_layout():
    matrix = torch.tensor([[1, 2], [3, 4]], dtype=torch.int16)
    assert messages.tensor_bytes(matrix.T) == struct.pack("4h", 1, 3, 2, 4)
    assert messages.tensor_bytes(matrix[:1, 1]) == struct.pack("h", 2)
    assert messages.tensor_bytes(matrix[1, 0]) == struct.pack("h", 3)
    assert messages.tensor_bytes(matrix[:0]) == b""
    assert messages.tensor_bytes(torch.ones(1, dtype=torch.bfloat16)) == struct.pack("H", 0x3F80)
