"""SmolLM2's causal attention with grouped queries, as captured. The weights are random."""

import torch

aten = torch.ops.aten


def strided(values, strides):
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w0", torch.full((1, 1, 128, 128), torch.finfo().min).triu(1))

    def forward(self, x0, x1, x2):
        unsqueeze = aten.unsqueeze.default(x0, 2)
        expand = aten.expand.default(unsqueeze, [1, 3, 3, 128, 64])
        clone = aten.clone.default(expand, memory_format=torch.contiguous_format)
        view = aten._unsafe_view.default(x1, [1, 128, 192])
        view_1 = aten.view.default(view, [1, 128, -1, 64])
        transpose = aten.transpose.int(view_1, 1, 2)
        unsqueeze_1 = aten.unsqueeze.default(transpose, 2)
        expand_1 = aten.expand.default(unsqueeze_1, [1, 3, 3, 128, 64])
        clone_1 = aten.clone.default(expand_1, memory_format=torch.contiguous_format)
        view_2 = aten._unsafe_view.default(clone, [1, 9, 128, 64])
        view_3 = aten._unsafe_view.default(clone_1, [1, 9, 128, 64])
        attention = aten._scaled_dot_product_flash_attention_for_cpu.default(
            x2, view_2, view_3, attn_mask=self.w0, scale=0.125
        )
        attention_out = attention[0]
        return attention_out


def get_inputs():
    return [
        strided(torch.randn((1, 3, 128, 64)), (24576, 64, 192, 1)),
        torch.randn((128, 192)),
        strided(torch.randn((1, 9, 128, 64)), (73728, 64, 576, 1)),
    ]


def get_init_inputs():
    return []
