import json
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
