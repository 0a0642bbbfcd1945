"""The squared distances from each point of a cloud to its 8 nearest neighbours in another."""

import torch


def nearest(points, cloud):
    distances = (points[:, None, :] - cloud[None, :, :]).square().sum(dim=-1)
    return distances.topk(8, dim=1, largest=False).values


class Model(torch.nn.Module):
    def forward(self, points, cloud):
        return nearest(points, cloud)


def get_inputs():
    return [torch.randn(1024, 3), torch.randn(2048, 3)]
