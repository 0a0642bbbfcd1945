"""The roofline's floor for a reference that no profile covers, from one eager call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from autokernel.capture.model_file import ModelFile
from autokernel.capture.placement import resolve
from autokernel.capture.tensors import fits_bfloat16
from autokernel.core.profile import Ceilings, Placement
from autokernel.harness.memory import tensors_in
from autokernel.harness.precision import LightDispatchMode, tf32_operators
from autokernel.profiling.cost import CPU_ATTENTION, GATHERS, Cost, attention_flops, distinct_bytes, roofline
from autokernel.profiling.machine import cache_bytes, highest, measure_ceilings


class _Meter(LightDispatchMode):
    """Counts low where it is unsure, so that a right figure is not flagged."""

    def __init__(self, operands: list[torch.Tensor]) -> None:
        super().__init__()
        self.flops, self.dtype = 0, "float32"
        self.read = {tensor.untyped_storage().data_ptr(): 0 for tensor in operands}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.is_view or name in GATHERS or name.endswith(("_", "_like")) or name.startswith("new_"):
            return result
        tensors = tensors_in(args)
        for tensor in tensors:
            if (storage := tensor.untyped_storage().data_ptr()) in self.read:
                self.read[storage] = max(self.read[storage], distinct_bytes(tensor))
        if func.overloadpacket is CPU_ATTENTION:
            query, key, values = (each.shape for each in tensors[:3])
            self.flops += attention_flops(query, key, values, is_causal=True)  # a mask may hide half
        elif formula := flop_registry.get(func.overloadpacket):
            flops = formula(*args, **kwargs or {}, out_val=result)
            self.flops += flops // 2 if "attention" in name else flops  # a mask may hide half
            if tensors[0].itemsize == 2:
                self.dtype = str(tensors[0].dtype).removeprefix("torch.")
            elif name in tf32_operators(tensors[0].device):
                self.dtype = "tf32"
        return result


def floor_ms(reference: Path, where: str) -> float:
    placement = resolve(Placement(device=where))
    file = ModelFile(reference, placement)
    return model_floor_ms(file.build(), file.inputs(), torch.device(placement.device))


def model_floor_ms(
    model: torch.nn.Module, inputs: list[Any], device: torch.device, earlier: Sequence[Ceilings] = ()
) -> float:
    """`earlier` ceilings count where they are higher: a busy moment would raise the floor."""
    with torch.no_grad(), _Meter(tensors_in([inputs, model.state_dict()])) as meter:
        outputs = tensors_in(model(*inputs))
    written = sum(distinct_bytes(y) for y in outputs if y.untyped_storage().data_ptr() not in meter.read)
    for weight in filter(fits_bfloat16, model.parameters()):
        if (storage := weight.untyped_storage().data_ptr()) in meter.read:
            meter.read[storage] //= 2
    # A processor's ceiling is that of fp32, which its 16-bit instructions can pass.
    flops = meter.flops if device.type == "cuda" or meter.dtype == "float32" else 0
    cost = Cost(flops, 0, sum(meter.read.values()) + written, meter.dtype)
    ceilings = highest([measure_ceilings(device, meter.dtype), *earlier])
    return roofline(cost, ceilings, 0, cache_bytes(device))[0]
