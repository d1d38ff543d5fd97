"""ResNets of 18 to 152 layers, with the parameter names of torchvision and timm."""

from collections import OrderedDict

from torch import Tensor, nn


class BasicBlock(nn.Module):
    """The residual block of ResNet-18: two 3x3 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    """The residual block of ResNet-50: a narrow 3x3 convolution between two 1x1 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        self.conv1 = nn.Conv2d(inputs, narrow, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(narrow)
        self.conv2 = nn.Conv2d(narrow, narrow, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(narrow)
        self.conv3 = nn.Conv2d(narrow, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        y: Tensor = self.bn3(self.conv3(narrow))
        return y.add_(self.downsample(x)).relu_()


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    """Return a block's skip connection, which is the identity unless the channels change."""
    if inputs == outputs:
        return nn.Sequential()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


class ResNet18(nn.Sequential):
    """ResNet-18 for images of any size. Without `outputs`, it returns the pooled features.

    Images of up to 64 pixels a side get a 3x3 stem that keeps their resolution.
    """

    block: type[BasicBlock | Bottleneck] = BasicBlock
    stages = ((64, 2), (128, 2), (256, 2), (512, 2))
    """The number of filters and the number of blocks in each stage."""

    def __init__(self, channels: int, height: int, width: int, outputs: int | None) -> None:
        side = max(height, width)
        small = side <= 64
        kernel, stride = (3, 1) if small else (7, 2)
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(channels, 64, kernel, stride, padding=kernel // 2, bias=False),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.Identity() if small else nn.MaxPool2d(3, 2, padding=1),
        )
        channels = 64
        for number, (filters, blocks) in enumerate(self.stages, 1):
            # Batch norm cannot train on one image of one pixel.
            stride = 2 if number > 1 and side > 2 else 1
            layers[f"layer{number}"] = nn.Sequential(
                self.block(channels, filters, stride),
                *(self.block(filters, filters, 1) for _ in range(blocks - 1)),
            )
            channels, side = filters, -(-side // stride)
        fc = nn.Linear(channels, outputs) if outputs else nn.Identity()
        layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=fc)
        super().__init__(layers)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


class ResNet34(ResNet18):
    """ResNet-34, with the same stem and arguments as `ResNet18`."""

    stages = ((64, 3), (128, 4), (256, 6), (512, 3))


class ResNet50(ResNet18):
    """ResNet-50, with the same stem and arguments as `ResNet18`."""

    block = Bottleneck
    stages = ((256, 3), (512, 4), (1024, 6), (2048, 3))


class ResNet101(ResNet50):
    """ResNet-101, with the same stem and arguments as `ResNet18`."""

    stages = ((256, 3), (512, 4), (1024, 23), (2048, 3))


class ResNet152(ResNet50):
    """ResNet-152, with the same stem and arguments as `ResNet18`."""

    stages = ((256, 3), (512, 8), (1024, 36), (2048, 3))
