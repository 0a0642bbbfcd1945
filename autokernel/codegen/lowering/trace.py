"""Runs a problem on fake tensors and lowers each ATen call that it makes."""

import contextlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from autokernel.capture.dims import declared_dims
from autokernel.capture.model_file import ModelFile
from autokernel.codegen import index
from autokernel.codegen.kernels import Lowered, Tensor
from autokernel.codegen.lowering import (  # noqa: F401 (their rules)
    attention,
    contractions,
    convolutions,
    movement,
    pointwise,
    pooling,
    reductions,
    scans,
)
from autokernel.codegen.lowering.builder import RULES, Builder, Definition, Operand, Result, require
from autokernel.codegen.lowering.symbols import Layout, Symbols
from autokernel.core.errors import UnsupportedError

_MAX_OPERATIONS = 2000


def lower(path: Path, for_gpu: bool) -> Lowered:
    file = ModelFile(path)
    model, real_inputs = file.build(), file.inputs()
    require(all(isinstance(value, torch.Tensor) for value in real_inputs), "inputs that are not tensors")
    symbols = Symbols(declared_dims(file, [x.shape for x in real_inputs]), real_inputs)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbols.environment)
    real_weights = model.state_dict()
    builder = Builder(for_gpu, real_weights)
    tracer = _Tracer(builder, symbols)
    narrow = getattr(file.module, "FITS_BFLOAT16", ())

    def declare(
        name: str, real: torch.Tensor, role: Literal["input", "weight"], layout: Layout
    ) -> tuple[torch.Tensor, Tensor]:
        builder.require_dtype(real.dtype)
        require(real.numel(), "empty tensors")
        with fake_mode:
            fake = torch.empty_strided(*layout, dtype=real.dtype, device="cpu")
        shape, strides = map(symbols.sizes, layout)
        return fake, tracer.bind(fake, Tensor(name, shape, strides, real.dtype, role, name in narrow))

    def runs_at(sizes: Mapping[str, int]) -> bool:
        return _runs_on(model, ((symbols.layout(at, sizes), x.dtype) for at, x in enumerate(real_inputs)))

    inputs = [
        declare(builder.free_name(f"x{position}"), real, "input", symbols.layout(position, symbols.traced))
        for position, real in enumerate(real_inputs)
    ]
    weights = {
        name: declare(name, real, "weight", (real.shape, real.stride()))
        for name, real in real_weights.items()
    }
    state = {name: fake for name, (fake, _) in weights.items()}
    try:
        with torch.no_grad(), symbols.kept_open(), fake_mode, tracer:
            results = torch.func.functional_call(
                model, state, tuple(fake for fake, _ in inputs), tie_weights=False
            )
    except UnsupportedError:
        raise
    except Exception as error:  # data-dependent code, or a form of an operator that no rule foresees
        raise UnsupportedError(f"the generator cannot trace the problem: {str(error)[:200]}") from error
    several = isinstance(results, tuple) and len(results) > 1
    outputs = tracer.outputs(results if several else [results])
    symbols.require_general_trace(runs_at)
    return Lowered(
        inputs=tuple(tensor for _, tensor in inputs),
        weights=tuple(tensor for _, tensor in weights.values()),
        outputs=outputs,
        kernels=tuple(builder.kernels),
        shares_weights=getattr(file.module, "SHARES_WEIGHTS", False),
    )


def _runs_on(model: torch.nn.Module, forms: Iterable[tuple[Layout, torch.dtype]]) -> bool:
    quiet = mock.patch.object(fake_tensor.log, "disabled", True)  # it logs each error that it raises
    with contextlib.suppress(Exception), quiet, torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        model(*(torch.empty_strided(*layout, dtype=dtype) for layout, dtype in forms))
        return True
    return False


def _storage(fake: torch.Tensor) -> int:
    return fake.untyped_storage()._cdata


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Tracer(TorchDispatchMode):
    """Knows which Tensor each storage holds. A view is then just its strides and offset."""

    def __init__(self, builder: Builder, symbols: Symbols) -> None:
        super().__init__()
        self._builder, self._symbols = builder, symbols
        # The fake tensor is kept so that its storage's address is not used again.
        self._contents: dict[int, tuple[torch.Tensor, Tensor]] = {}

    def bind(self, fake: torch.Tensor, tensor: Tensor) -> Tensor:
        self._contents[_storage(fake)] = fake, tensor
        return tensor

    def outputs(self, results: Sequence[Any]) -> tuple[Tensor, ...]:
        require(all(isinstance(result, torch.Tensor) for result in results), "results that are not tensors")
        outputs = []
        for result in map(self._operand, results):
            strides = result.strides if index.is_dense(result.shape, result.strides) else None
            outputs.append(self._builder.map(result, result.shape, strides, result.tensor.dtype).tensor)
        return tuple(outputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") is not None:  # the trace is the same wherever the problem runs
            kwargs = {**kwargs, "device": torch.device("cpu")}
        is_question = func.namespace == "prim" or func.__name__.startswith("sym_")  # such as for a device
        if is_question:
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # inside a decomposition, composite operators arrive whole
                return func.decompose(*args, **kwargs)
        name = func.overloadpacket.__name__
        has_algorithms = name in ("convolution", "pow")
        with self._symbols.choosing_an_algorithm() if has_algorithms else contextlib.nullcontext():
            results = func(*args, **kwargs)
        if func._schema.is_mutable:
            self._require_own_tensor(name, args[0])
            name = name.removesuffix("_")
        elif {*map(_storage, _tensors(results))} <= {*map(_storage, _tensors(args))} or "empty" in name:
            return results
        if not any(result.numel() for result in _tensors(results)) and _tensors(results):
            return results
        if name == "cat":
            args = ([part for part in args[0] if part.numel()], *args[1:])
        if name in RULES:
            self._apply_rule(name, _tensors(results), args, kwargs)
        else:
            self._decompose(func, results, args, kwargs)
        return results

    def _require_own_tensor(self, name: str, written: torch.Tensor) -> None:
        _, tensor = self._contents.get(_storage(written), (None, None))
        whole = written.numel() * written.element_size() == written.untyped_storage().nbytes()
        own = tensor is None or tensor.role == "computed"
        require(
            whole and own and name.removesuffix("_") in RULES and name.endswith("_"), f"this in-place {name}"
        )

    def _operand(self, fake: torch.Tensor) -> Operand:
        require(
            _storage(fake) in self._contents, "tensors besides inputs, weights and operators' main results"
        )
        _, tensor = self._contents[_storage(fake)]
        require(fake.dtype == tensor.dtype and fake.numel(), "empty or reinterpreted views")
        view = self._result(fake)
        return Operand(tensor, view.shape, view.strides, self._symbols.size(fake.storage_offset()))

    def _result(self, fake: torch.Tensor) -> Result:
        return Result(self._symbols.sizes(fake.shape), self._symbols.sizes(fake.stride()), fake.dtype)

    def _apply_rule(self, name: str, results: list[torch.Tensor], args: Any, kwargs: Any) -> None:
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._operand, (args, kwargs))
        args, kwargs = pytree.tree_map_only(torch.SymInt, self._symbols.size, (args, kwargs))
        self._builder.require_dtype(results[0].dtype)
        require(
            len(self._builder.kernels) < _MAX_OPERATIONS,
            f"problems of more than {_MAX_OPERATIONS:,} primitive operations, such as a long Python loop",
        )
        try:
            call = inspect.signature(RULES[name]).bind(
                self._builder, self._result(results[0]), *args, **kwargs
            )
        except TypeError:
            raise UnsupportedError(f"the generator does not support this form of {name}") from None
        definitions = RULES[name](*call.args, **call.kwargs)
        for result, definition in zip(
            results, definitions if isinstance(definitions, tuple) else [definitions], strict=False
        ):
            self._define(result, definition)

    def _decompose(self, func: Any, results: Any, args: Any, kwargs: Any) -> None:
        with self:
            parts = (
                decomposition_table[func](*args, **kwargs) if func in decomposition_table else NotImplemented
            )
        require(parts is not NotImplemented, str(func))
        # Copied, because later views count on the operator's own strides. Inlining removes the copies.
        for result, part in zip(_tensors(results), _tensors(parts), strict=True):
            if result.numel() and _storage(part) in self._contents and part.shape == result.shape:
                self._define(result, self._operand(part))

    def _define(self, result: torch.Tensor, definition: Definition) -> None:
        layout = self._result(result)
        self.bind(result, self._builder.map(definition, layout.shape, layout.strides, result.dtype).tensor)
