"""The built-in networks. No file imports Potluck, because a copy is saved with the model."""

from torch import nn

from potluck.models.networks.cnn import CNN
from potluck.models.networks.lenet import LeNet
from potluck.models.networks.linear import Linear
from potluck.models.networks.mlp import MLP
from potluck.models.networks.resnet import ResNet18, ResNet50
from potluck.models.networks.unet import UNet

UNET = "unet"
"""The `model.name` of the only built-in network that segments."""
NETWORKS: dict[str, type[nn.Module]] = {
    "linear": Linear,
    "mlp": MLP,
    "lenet": LeNet,
    "cnn": CNN,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    UNET: UNet,
}
NETWORKS_WITH_BATCH_NORM = frozenset({"cnn", "resnet18", "resnet50"})
