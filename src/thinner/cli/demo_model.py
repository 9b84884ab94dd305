"""The model of `thinner demo`: a small residual network for 8x8 images of digits."""

from torch import Tensor, nn


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = convolution(width, width), convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.second(self.first(x).relu())).relu()


class DigitNet(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.stem = convolution(1, width)
        self.fine = ResidualBlock(width)
        self.shrink = convolution(width, 2 * width, stride=2)
        self.coarse = ResidualBlock(2 * width)
        self.head = nn.Linear(2 * width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.fine(self.stem(x).relu())
        x = self.coarse(self.shrink(x).relu())
        return self.head(x.mean((2, 3)))
