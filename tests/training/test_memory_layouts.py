"""A model trains alike whatever memory layout the engine gives it."""

import copy

import pytest
import torch
from support import lines
from torch import nn
from torch.utils.data import TensorDataset

from potluck.models.networks.lenet import LeNet
from potluck.models.networks.resnet import BasicBlock
from potluck.training.memory_layouts import use_channels_last


class Viewing(nn.Module):
    """`view` refuses channels-last."""

    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(3, 4, 3), nn.Linear(4 * 18 * 18, 5)

    def forward(self, x):
        return self.out(self.conv(x).view(len(x), -1))


def ending(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LazyLinear(5))


MODELS = {
    "lenet": lambda: LeNet(3, 20, 20, 5),
    "relu first": lambda: ending(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2)),
    "relu in place": lambda: ending(nn.Conv2d(3, 6, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
    "strides and padding": lambda: ending(
        nn.Conv2d(3, 5, (3, 2), 2, 1, dilation=2, bias=False), nn.MaxPool2d(3, 2, 1)
    ),
    "groups and reflection": lambda: ending(
        nn.Conv2d(3, 6, 3, groups=3),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"),
        nn.MaxPool2d(2, ceil_mode=True),
    ),
    "residual": lambda: ending(nn.Conv2d(3, 16, 1), BasicBlock(16, 8, 2)),
    "narrow shortcut": lambda: ending(BasicBlock(3, 8, 2)),
    "view": Viewing,
}


def example(name):
    torch.manual_seed(0)
    model, x, y = MODELS[name](), torch.rand(6, 3, 20, 20), torch.arange(6) % 5
    model(x)
    return model, x, y


def gradients(model, x, y):
    nn.functional.cross_entropy(model(x), y).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_the_plain_models(name):
    plain, x, y = example(name)
    tuned = copy.deepcopy(plain)
    use_channels_last(tuned, lambda: tuned(x))
    torch.testing.assert_close(gradients(tuned, x, y), gradients(plain, x, y))


@pytest.mark.parametrize(("name", "changed"), [("residual", True), ("narrow shortcut", False)])
def test_channels_last_is_used_unless_it_would_crash_some_processors(name, changed):
    """Those with AVX2 and no AVX-512, so that elsewhere the other tests would not show it."""
    model, x, _ = example(name)
    use_channels_last(model, lambda: model(x))
    assert any(not parameter.is_contiguous() for parameter in model.parameters()) == changed


def test_a_strategy_can_flatten_lenets_parameters_and_gradients():
    plain, x, y = example("lenet")
    tuned = copy.deepcopy(plain)
    use_channels_last(tuned, lambda: tuned(x))
    assert tuned[0](x).is_contiguous(memory_format=torch.channels_last)
    found, expected = (
        nn.utils.parameters_to_vector([*model.parameters(), *gradients(model, x, y).values()])
        for model in (tuned, plain)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["lenet", "residual", "narrow shortcut", "view"])
def test_a_round_equals_a_plain_step_and_returns_a_plain_model(name):
    plain, x, y = example(name)
    trained = lines.train(plain, [TensorDataset(x, y)], rounds=1, local={"lr": 0.1}).model
    gradients(plain, x, y)
    torch.optim.SGD(plain.parameters(), 0.1).step()

    torch.testing.assert_close(trained.state_dict(), plain.state_dict())
    assert "forward" not in vars(trained)
    assert all(parameter.is_contiguous() for parameter in trained.parameters())
