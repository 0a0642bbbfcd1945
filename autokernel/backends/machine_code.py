"""Reads from a built library what its kernels do, for x86-64 and AArch64."""

import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"^\s*([0-9a-f]+):\s+(\S+)[ \t]*([^#<\n]*)", re.MULTILINE)
_JUMP = re.compile(r"j\w+|b(\.\w+)?|[ct]bn?z")
_X86_PACKED = re.compile(r"v?(add|sub|mul|div|max|min|fn?m(add|sub)\d+)p[sdh]")
_X86_ADDITION = re.compile(r"v?(add|fn?m(add|sub)\d+)[ps][sdh]")
_ARM_ARITHMETIC = re.compile(r"f(add|sub|mul|div|max|min|mla|mls|madd)")
_ARM_ADDITION = re.compile(r"f(add|mla|mls|madd)")
_REGISTER = re.compile(r"%[xyz]mm(\d+)|\b[vqsd](\d+)\b")


class MachineCode(NamedTuple):
    vector_bits: int
    accumulators: int
    prefetches: bool


class _Instruction(NamedTuple):
    address: int
    name: str
    operands: str


def inspect(libraries: Iterable[Path]) -> MachineCode:
    listings = [
        subprocess.run(
            ["objdump", "-d", "--no-show-raw-insn", library], capture_output=True, text=True, check=True
        ).stdout
        for library in libraries
    ]
    return read(listings)


def read(listings: Sequence[str]) -> MachineCode:
    codes = [
        [_Instruction(int(address, 16), name, operands) for address, name, operands in _LINE.findall(listing)]
        for listing in listings
    ]
    instructions = [instruction for code in codes for instruction in code]
    return MachineCode(
        vector_bits=max(map(_vector_bits, instructions), default=0),
        accumulators=max((_accumulators(loop) for code in codes for loop in _inner_loops(code)), default=0),
        prefetches=any(each.name.startswith(("prefetch", "prfm")) for each in instructions),
    )


def _vector_bits(instruction: _Instruction) -> int:
    if _X86_PACKED.fullmatch(instruction.name):
        return 512 if "zmm" in instruction.operands else 256 if "ymm" in instruction.operands else 128
    return 128 if _ARM_ARITHMETIC.match(instruction.name) and instruction.operands.startswith("v") else 0


def _inner_loops(code: Sequence[_Instruction]) -> Iterable[Sequence[_Instruction]]:
    """The stretches that end in a jump back to their start, and hold no other such jump."""
    positions = {instruction.address: index for index, instruction in enumerate(code)}
    last_end = -1
    for end, instruction in enumerate(code):
        target = _JUMP.fullmatch(instruction.name) and re.search(
            r"\b(?:0x)?([0-9a-f]+)\s*$", instruction.operands
        )
        start = positions.get(int(target[1], 16), end) if target else end
        if last_end < start < end:
            yield code[start:end]
            last_end = end


def _accumulators(loop: Sequence[_Instruction]) -> int:
    """Registers that the loop adds to and never otherwise writes: their sums go from turn to turn."""
    added, overwritten = set(), set()
    for instruction in loop:
        registers = [x86 or arm for x86, arm in _REGISTER.findall(instruction.operands)]
        if not registers:
            continue
        if "%" in instruction.operands:  # AT&T order: the destination is last
            if not re.search(r"%[xyz]mm\d+(\{.*\})?\s*$", instruction.operands):
                continue
            *sources, destination = registers
            adds = _X86_ADDITION.fullmatch(instruction.name)
            in_place = instruction.name.startswith(("vf", "add"))
        else:
            if instruction.name.startswith("st"):
                continue
            destination, *sources = registers
            adds = _ARM_ADDITION.fullmatch(instruction.name)
            in_place = instruction.name in ("fmla", "fmls")
        if adds and (in_place or destination in sources):
            added.add(destination)
        else:
            overwritten.add(destination)
    return len(added - overwritten)
