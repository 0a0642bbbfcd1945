"""The kinds of operator that a problem's source names, in ATen's spelling or a person's."""

import re
from typing import Literal

Operator = Literal[
    "matmul",
    "attention",
    "convolution",
    "norm",
    "softmax",
    "reduction",
    "activation",
    "scan",
    "gather",
    "pooling",
    "sort",
    "similarity",
]

_UNROLLED_STEPS = 16  # a captured loop over time picks a slice in each step
_SPELLINGS: dict[Operator, str] = {
    "matmul": r"\b(add|b|baddb)?mm\b|matmul|linear|einsum|tensordot|cdist|\S +@ +\S",
    "attention": r"attention|attn|sdpa",
    "convolution": r"convolution|conv_?(transpose)?[123]d",
    "norm": r"norm|rsqrt|\bvar(_mean)?\b",
    "softmax": r"softmax|logsumexp|cross_?entropy",
    "reduction": r"\.(a|arg)?(max|min)\b|\.(sum|mean|prod)\b",
    "activation": r"gelu|silu|swish|mish|sigmoid|tanh|softplus|\.(exp|erf|log)\b",
    "scan": r"cum(sum|prod|max|min)|scan|recurren|\b(lstm|gru|rnn)|^ +for \w+ in (reversed\()?range",
    "gather": r"embedding|gather|scatter|\.index(_\w+)?\b",
    "pooling": r"pool",
    "sort": r"sort|topk|median|kthvalue",
}


def operators_in(source: str) -> set[Operator]:
    flags = re.IGNORECASE | re.MULTILINE
    kinds = {kind for kind, spelling in _SPELLINGS.items() if re.search(spelling, source, flags)}
    if {"matmul", "softmax"} <= kinds:
        kinds.add("attention")
    if "matmul" in kinds and re.search(r"\.(a|arg)?(max|min)\b|topk|cdist", source):
        kinds.add("similarity")
    if source.count("aten.select") >= _UNROLLED_STEPS:
        kinds.add("scan")
    return kinds
