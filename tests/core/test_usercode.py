from functools import partial

import pytest
import torch
from torch import nn

from potluck import InputError
from potluck.core.usercode import describe_callable, digests_of, load_reference


def test_a_file_may_import_its_neighbours_and_leaves_nothing_beside_them(tmp_path):
    (tmp_path / "a_neighbour.py").write_text("ANSWER = 42")
    (tmp_path / "mine.py").write_text("from a_neighbour import ANSWER")
    assert load_reference("mine.py:ANSWER", tmp_path) == 42
    assert {path.name for path in tmp_path.iterdir()} == {"a_neighbour.py", "mine.py"}


def test_a_missing_file_is_named_before_it_is_run_too(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.py"):
        digests_of("gone.py:Net", tmp_path)


def test_an_edited_file_is_run_again(tmp_path):
    for version in (1, 2):
        (tmp_path / "mine.py").write_text(f"VERSION = {version}")
        assert load_reference("mine.py:VERSION", tmp_path) == version


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.py", "'file.py:Name'"),
        ("gone.py:Net", r"Cannot read .*gone\.py"),
        ("mine.py:net", "Did you mean 'Net'"),
        ("broken.py:Net", r"broken\.py failed to load: ZeroDivisionError"),
    ],
)
def test_a_wrong_reference_is_explained(tmp_path, reference, message):
    (tmp_path / "mine.py").write_text("class Net: ...")
    (tmp_path / "broken.py").write_text("1 / 0")
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            load_reference(reference, tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda parameters: torch.optim.SGD(parameters, lr=n),
        lambda n: lambda parameters, lr=n: torch.optim.SGD(parameters, lr),
        lambda n: eval(f"lambda parameters: torch.optim.SGD(parameters, lr={n})"),
        lambda n: eval("lambda parameters: SGD(parameters, lr)", {"lr": n}),
        lambda n: partial(torch.optim.Adam, betas=(n, 0.99)),
        lambda n: nn.CrossEntropyLoss(label_smoothing=n),
        lambda n: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(n)),
        lambda n: (lambda a, b: a - b) if n == 0.1 else (lambda a, b: b - a),
        lambda n: nn.Sequential(nn.Linear(2, 2), nn.Dropout(n)).train(bool(torch.randint(2, ()))),
    ],
)
def test_what_is_passed_from_python_is_known_by_its_settings(make):
    assert len({describe_callable(make(0.1)) for _ in range(8)}) == 1
    assert describe_callable(make(0.1)) != describe_callable(make(0.2))
