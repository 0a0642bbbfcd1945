"""From a Dynamo graph to functional ATen, with high-level operators kept whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from autokernel.capture.fast_paths import spell_out
from autokernel.capture.neutral import keep_whole
from autokernel.capture.operators import base, is_getitem, op_name

_LITERAL_ELEMENTS = 1024


class UnfaithfulError(Exception):
    """Statements would not do what the graph does. The message completes "left to PyTorch: ..."."""


def lower(dynamo_graph: fx.GraphModule, arguments: Sequence[Any], neutral: bool) -> fx.GraphModule:
    """Must be called from a Dynamo back end. Writes to arguments become trailing `copy_` nodes."""
    for argument in arguments:
        if isinstance(argument, torch.SymInt):
            continue
        if type(argument) not in (torch.Tensor, torch.nn.Parameter):
            raise UnfaithfulError(f"it takes a {type(argument).__name__}, which is not a plain tensor")
        if argument.layout != torch.strided or argument.is_nested or argument.is_quantized:
            raise UnfaithfulError("it takes a sparse, nested or quantized tensor")
    lowered = []

    def keep(module: fx.GraphModule, _: object) -> fx.GraphModule:
        lowered.append((module, TracingContext.get().fw_metadata))
        return module

    plain = spell_out(keep_whole(dynamo_graph) if neutral else dynamo_graph, neutral)
    aot_module_simplified(plain, arguments, keep, keep_inference_input_mutations=True)  # type: ignore[arg-type]
    module, metadata = lowered[0]
    _require_plain_calls(module.graph)
    if len(module.graph.find_nodes(op="placeholder")) != len(arguments):
        raise UnfaithfulError("it writes to arguments that share memory")
    _require_no_epilogue(metadata)
    if len(results(module.graph)) != len(results(dynamo_graph.graph)):
        raise UnfaithfulError("it records gradients")
    return module


def results(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def inline_constants(module: fx.GraphModule) -> fx.Graph:
    """The module's graph, with the tensors that it holds spelled as literals."""
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = getattr(module, node.target)
        if tensor.numel() > _LITERAL_ELEMENTS:
            raise UnfaithfulError(f"it builds a tensor from {tensor.numel()} literal values")
        options = {"dtype": tensor.dtype} | ({} if tensor.is_cpu else {"device": tensor.device})
        with module.graph.inserting_before(node):
            literal = module.graph.call_function(torch.tensor, (tensor.tolist(),), options)
        literal.meta = node.meta
        node.replace_all_uses_with(literal)
        module.graph.erase_node(node)
    return module.graph


def require_own_storage(graph: fx.Graph) -> None:
    """Where an argument lies in its storage is no part of a fingerprint, so nothing may depend on it."""
    for node in graph.nodes:
        if op_name(node).startswith("as_strided") and base(node.all_input_nodes[0]).op == "placeholder":
            raise UnfaithfulError("it addresses an argument's storage with as_strided")


def _require_plain_calls(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op != "call_function" or _is_size(node.meta.get("val")):
            continue
        if not (isinstance(node.target, OpOverload) or is_getitem(node)):
            raise UnfaithfulError(f"it calls {node.target.__name__}, which is not a plain operator")
        for result in tree_leaves(node.meta.get("val")):
            static = isinstance(result, torch.Tensor) and all(map(_is_size, result.shape))
            if result is not None and not static:
                raise UnfaithfulError(f"the result of {node.target} has a size or value that depends on data")
    if not all(result is None or isinstance(result, fx.Node) for result in results(graph)):
        raise UnfaithfulError("it returns something other than tensors")


def _is_size(value: object) -> bool:
    """A number, or a symbol that the shapes of the inputs decide."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymBool)
    return type(value) is int or (is_symbolic and value.node.hint is not None)  # type: ignore[attr-defined]


def _require_no_epilogue(metadata: Any) -> None:
    """Refuses what AOTAutograd would mend after the graph has run."""
    if metadata.num_mutated_inp_runtime_indices or any(
        argument.mutates_metadata or argument.mutates_storage_metadata for argument in metadata.input_info
    ):
        raise UnfaithfulError("it changes an argument's shape or storage")
    if metadata.grad_enabled_mutation is not None:
        raise UnfaithfulError("it switches gradients on or off")
    for result in metadata.output_info:
        if (
            result.output_type == OutputType.alias_of_input
            and metadata.input_info[result.base_idx].mutates_data
        ):
            raise UnfaithfulError("it returns a view of an argument that it writes to")
