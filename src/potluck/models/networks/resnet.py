"""ResNet-18, with torchvision's parameter names."""

from collections import OrderedDict

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Sequential):
    """Images of up to 64 pixels a side get a 3x3 stem that keeps their resolution."""

    def __init__(self, channels: int, height: int, width: int, outputs: int) -> None:
        side = max(height, width)
        small = side <= 64
        kernel, stride = (3, 1) if small else (7, 2)
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(channels, 64, kernel, stride, padding=kernel // 2, bias=False),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.Identity() if small else nn.MaxPool2d(3, 2, padding=1),
            layer1=nn.Sequential(Block(64, 64, 1), Block(64, 64, 1)),
        )
        for number, filters in ((2, 128), (3, 256), (4, 512)):
            stride = 2 if side > 2 else 1  # batch norm cannot train on one image of one pixel
            side = -(-side // stride)
            layers[f"layer{number}"] = nn.Sequential(
                Block(filters // 2, filters, stride), Block(filters, filters, 1)
            )
        layers.update(
            avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, outputs)
        )
        super().__init__(layers)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
