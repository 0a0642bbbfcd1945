"""ColBERT's late interaction: one query against 64 padded documents."""

import torch


def maxsim(query, documents, is_token):
    """query: (tokens, width); documents: (count, length, width); is_token: (count, length)."""
    scores = torch.einsum("qw,dlw->dql", query, documents)
    return scores.masked_fill(~is_token[:, None, :], -1e4).max(dim=-1).values.sum(dim=-1)


class Model(torch.nn.Module):
    def forward(self, query, documents, is_token):
        return maxsim(query, documents, is_token)


def get_inputs():
    lengths = torch.randint(90, 181, (64, 1))
    return [torch.randn(32, 128), torch.randn(64, 180, 128), torch.arange(180) < lengths]
