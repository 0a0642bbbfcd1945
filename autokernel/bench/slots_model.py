"""The model whose kernels `bench slots` searches."""

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 256, 8, stride=8)
        self.layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
        self.head = torch.nn.Linear(256, 1000)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(image).flatten(2).transpose(1, 2)
        return self.head(self.layer(tokens).mean(1)).softmax(-1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 3, 64, 64)]
