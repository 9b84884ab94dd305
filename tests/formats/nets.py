"""The architectures that the released folders were made from."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv2d(4, 8, 3), nn.Linear(32, 12), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.hidden(self.conv(x).relu().view(-1, 32)).relu())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)
        self.branch, self.block = nn.Conv2d(6, 6, 1), nn.Sequential(nn.Conv2d(6, 6, 1), nn.Tanh())
        self.head = nn.Linear(24, 3)

    def forward(self, x):
        x = self.norm(self.stem(x)).tanh()
        return self.head(self.block(x + self.branch(x)).flatten(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return (x + self.second(self.first(x).relu())).relu()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = (
            nn.Conv2d(4, 8, 1),
            nn.Sequential(Block(), Block()),
            nn.Linear(8, 3),
        )

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


class Scaled(Residual):
    """It has a plain tensor attribute and extra state."""

    def __init__(self):
        super().__init__()
        self.mean, self.gain = torch.zeros(4, 1, 1), 1.0

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def forward(self, x):
        return self.gain * super().forward(x - self.mean)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.embed((31.5 * (x + 1)).long()).mean((1, 2, 3)))[:, :3]
