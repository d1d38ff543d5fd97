"""A user's own module and torch datasets as an objective."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from tasks.harness import everything
from torch import nn
from torch.utils.data import Subset, TensorDataset

from potluck.core.errors import InputError
from potluck.data.torch_examples import DatasetExamples
from potluck.tasks.torch_datasets import DatasetObjective

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(60) % 3


class TwoArguments(nn.Linear):
    def forward(self, a, b):
        return super().forward(a + b)


class OneDict(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["a"] + batch["b"])


def measured(model, dataset, loss=None):
    objective, examples = DatasetObjective(model, loss), DatasetExamples(dataset)
    batches = map(examples.batch, torch.arange(len(examples)).split(16))
    return objective.metrics(objective.tally(objective.build(), batches, lambda *_: None))


def test_every_dataset_gives_the_same_batch():
    pairs = [(x, int(y)) for x, y in zip(X, CLASSES, strict=True)]
    backwards = Subset(TensorDataset(X.flip(0), CLASSES.flip(0)), range(59, -1, -1))
    for dataset in (pairs, TensorDataset(X, CLASSES), backwards):
        batch = DatasetExamples(dataset).batch(torch.tensor([5, 0]))
        assert torch.equal(batch.inputs, X[[5, 0]])
        assert (batch.targets.tolist(), batch.weight) == ([2, 0], 2)
    with pytest.raises(InputError, match="pair"):
        everything(DatasetExamples(list(X)))


def test_build_copies_the_model():
    model = nn.Linear(3, 3)
    built = DatasetObjective(model, None).build()
    assert torch.equal(built.weight, model.weight)
    assert built.weight.data_ptr() != model.weight.data_ptr()


def test_integer_targets_are_classes():
    model = nn.Linear(3, 3)
    p = model(X).double().softmax(1).detach().numpy()
    found = measured(model, TensorDataset(X, CLASSES.int()))
    assert found["loss"] == pytest.approx(reference.log_loss(CLASSES, p))
    assert found["accuracy"] == reference.accuracy_score(CLASSES.numpy(), p.argmax(1))
    assert found.keys() == {"loss", "accuracy", "auc", "f1"}


def test_float_targets_are_not_broadcast():
    model, y = nn.Linear(3, 1), X[:, 0]
    errors = (model(X)[:, 0] - y).detach().numpy()
    mse, mae = np.square(errors).mean(), np.abs(errors).mean()
    expected = pytest.approx({"loss": mse, "mse": mse, "mae": mae}, rel=1e-5)
    assert measured(model, TensorDataset(X, y)) == expected
    own = measured(model, TensorDataset(X, y[:, None]), nn.L1Loss())
    assert own == pytest.approx({"loss": mae}, rel=1e-5)


@pytest.mark.parametrize("targets", [X[:, 0], CLASSES])
def test_outputs_that_do_not_fit_the_targets_are_refused(targets):
    with pytest.raises(InputError, match="do not fit"):
        measured(nn.Linear(3, 2), TensorDataset(X, targets))


def test_several_inputs_reach_forward_in_the_form_that_it_takes():
    named, listed = [({"a": x, "b": x}, 0) for x in X], [((x, x), 0) for x in X]
    model, other = TwoArguments(3, 2), OneDict(3, 2)
    other.load_state_dict(model.state_dict())
    assert measured(model, named) == measured(model, listed) == measured(other, named)
