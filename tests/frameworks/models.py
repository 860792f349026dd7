import torch
from torch import nn
from torch.nn import functional as F

import syncnorm


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(3, 3, 1), norm(3), nn.SiLU()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


def network(norm=nn.BatchNorm2d):
    return nn.Sequential(nn.Conv2d(3, 3, 1), Block(norm), Block(norm), norm(3)).double()


class Supernet(nn.Module):
    def __init__(self, tracked=True):
        super().__init__()
        self.widest = nn.BatchNorm2d(3, track_running_stats=tracked, dtype=torch.float64)

    def forward(self, x, width):
        return self.narrowed(x[:, 3 - width :], self.widest, slice(3 - width, 3))

    @staticmethod
    def narrowed(x, layer, part):
        tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
        return F.batch_norm(x, *[None if each is None else each[part] for each in tensors], layer.training)


def statuses(model):
    return [row.status for row in syncnorm.describe(model)]
