import pytest
import torch
from torch import nn

from potluck.models.networks.cnn import CNN
from potluck.models.networks.lenet import LeNet
from potluck.models.networks.linear import Linear
from potluck.models.networks.mlp import MLP
from potluck.models.networks.resnet import ResNet18, ResNet50


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_linear_starts_at_zero():
    assert not Linear(4, 3)(torch.ones(2, 2, 2)).any()


def test_mlp_has_the_published_size():
    assert size(MLP(784, [200, 200], 10)) == 199_210


def test_lenet_equals_the_usual_order_of_layers():
    torch.manual_seed(0)
    usual = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    torch.manual_seed(0)
    ours, x = LeNet(1, 28, 28, 10), torch.rand(4, 1, 28, 28)
    assert torch.equal(ours(x), usual(x))
    for model in (ours, usual):
        model(x).square().sum().backward()
    for mine, theirs in zip(ours.parameters(), usual.parameters(), strict=True):
        assert torch.equal(mine.grad, theirs.grad)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 8, 8), (1, 15, 40), (3, 16, 17), (4, 65, 33)])
def test_lenet_adapts_to_the_images(shape):
    assert LeNet(*shape, 5)(torch.rand(2, *shape)).shape == (2, 5)


def test_resnet_has_torchvisions_parameters():
    model = ResNet18(3, 224, 224, 1000)
    assert size(model) == 11_689_512
    names = model.state_dict().keys()
    assert len(names) == 122
    assert {"conv1.weight", "layer2.0.downsample.1.running_var", "fc.bias"} <= names


def test_resnet50_has_torchvisions_size_and_2048_features():
    with torch.device("meta"):
        assert size(ResNet50(3, 224, 224, 1000)) == 25_557_032
        assert ResNet50(3, 32, 32, None)(torch.zeros(2, 3, 32, 32)).shape == (2, 2048)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 28, 28), (3, 65, 33), (3, 224, 224)])
def test_the_cnn_stays_small_for_any_images(shape):
    model = CNN(*shape, None)
    assert model(torch.rand(2, *shape)).shape == (2, 256)
    assert size(model) < 1_200_000


def test_resnet_trains_on_one_tiny_image():
    model = ResNet18(1, 8, 8, 2)
    assert model.conv1.kernel_size == (3, 3)
    model(torch.rand(1, 1, 8, 8)).sum().backward()
