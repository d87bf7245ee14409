"""How many kernels an optimised XLA program launches and how many bytes they move, read from its HLO text.

A kernel reads each operand once and writes each result once, so caches and repeated reads are not modelled.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_WORKSPACE = re.compile(r", [su]8\[\d+\]\S*\)$")  # the last result of cuDNN and cuBLAS
_NAME = re.compile(r"%([\w.-]+)")

_NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element"),
    *("after-all", "add-dependency", "opt-barrier", "partition-id", "replica-id"),
}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # which operand holds the new values


class Counts(NamedTuple):
    launches: int
    bytes: int


class Kernel(NamedTuple):
    """`bytes` are those of all its launches."""

    name: str
    launches: int
    bytes: int


@dataclasses.dataclass(eq=False)
class _Instruction:
    name: str
    shape: str
    op: str
    attributes: str
    operands: list["_Instruction"]
    users: list["_Instruction"] = dataclasses.field(default_factory=list)
    parameters: list["_Instruction"] = dataclasses.field(default_factory=list)  # of a fusion's computation, in order

    @property
    def size(self) -> int:
        shape = _WORKSPACE.sub(")", self.shape) if 'custom_call_target="__cu' in self.attributes else self.shape
        arrays = _ARRAY.findall(shape)
        return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays) // 8

    def callees(self, *fields: str) -> list[str]:
        values = re.findall(rf"\b(?:{'|'.join(fields)})=(\{{[^}}]*|\S+)", self.attributes)
        return _NAME.findall(" ".join(values))

    def read(self) -> int:
        """How much of this array its users read: all of it, unless they only slice it or update it in place."""
        return min(sum(user.reads_inside(self) for user in self.users), self.size)

    def reads_inside(self, operand: "_Instruction") -> int:
        """As a step of a fusion, which computes only the values that later steps read."""
        if self.op == "fusion":
            return sum(
                own.read() for own, given in zip(self.parameters, self.operands, strict=True) if given is operand
            )
        if self.op in ("bitcast", "convert") and self.users:
            return operand.size * self.read() // max(self.size, 1)
        return self.reads(operand)

    def reads(self, operand: "_Instruction") -> int:
        if operand is not self.operands[0]:
            return operand.size
        if self.op in _UPDATES:  # a scatter combines the new values with the old ones
            return self.operands[-1].size if self.op == "scatter" else 0
        return self.size if self.op in _SLICES else operand.size

    def written(self) -> int:
        """As a fusion's result. An update of one of the fusion's operands writes only the new values."""
        if self.op in ("tuple", "bitcast"):
            return sum(operand.written() for operand in self.operands)
        target, updates = self, 0
        while target.op in _UPDATES or target.op == "bitcast":
            updates += target.operands[_UPDATES[target.op]].size if target.op in _UPDATES else 0
            target = target.operands[0]
        return updates if updates and target.op == "parameter" else self.size


_Computations = dict[str, list[_Instruction]]
"""Each one's instructions, with its root last. The entry is named ""."""


def _parse(text: str) -> _Computations:
    computations: _Computations = {}
    named: dict[str, _Instruction] = {}
    body: list[_Instruction] = []
    root: list[_Instruction] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body, root = computations.setdefault("" if header[1] else header[2], []), []
        elif line == "}":
            body += root
        elif found := _INSTRUCTION.match(line):
            is_root, name, shape, op, inside, attributes = found.groups()
            operands = [named[operand] for operand in _NAME.findall(inside)]
            if op.endswith(("-update", "-done")):  # the instruction that started it stands for the whole operation
                named[name] = operands[0]
                operands[0].shape = shape
                continue
            named[name] = own = _Instruction(name, shape, op.removesuffix("-start"), attributes, operands)
            if own.op == "parameter":
                own.attributes = inside
            elif own.op == "fusion":
                inner = (step for step in computations[own.callees("calls")[0]] if step.op == "parameter")
                own.parameters = sorted(inner, key=lambda step: int(step.attributes))
            for operand in set(operands):
                operand.users.append(own)
            (root if is_root else body).append(own)
    return computations


def _moved(kernel: _Instruction, computations: _Computations) -> int:
    if kernel.op == "fusion":
        return sum(own.read() for own in kernel.parameters) + computations[kernel.callees("calls")[0]][-1].written()
    result = kernel.operands[_UPDATES[kernel.op]] if kernel.op in _UPDATES else kernel
    return sum(map(kernel.reads, kernel.operands)) + result.size


def _walk(computations: _Computations, name: str, times: int, open_trips: int) -> Iterator[Kernel]:
    for step in computations[name]:
        if step.op == "while":
            stated = re.search(r'"known_trip_count":\{"n":"(\d+)"|at_most_(\d+)_trips\)*/while"', step.attributes)
            trips = int(stated[1] or stated[2]) if stated else open_trips
            yield from _walk(computations, step.callees("body")[0], times * trips, 1)
        elif step.op == "conditional":
            names = step.callees("branch_computations", "true_computation", "false_computation")
            branches = [list(_walk(computations, branch, times, open_trips)) for branch in names]
            yield from max(branches, key=lambda branch: sum(kernel.bytes for kernel in branch))
        elif step.op in ("call", "async"):  # a command buffer is a call
            yield from _walk(computations, step.callees("to_apply", "calls")[0], times, open_trips)
        elif step.op not in _NO_KERNEL:
            yield Kernel(step.name, times, times * _moved(step, computations))


def kernels(text: str, trips: int = 1) -> list[Kernel]:
    """Every kernel of a program. A conditional counts as its branch that moves most.

    A loop counts at the trips that XLA knows, or else at N if it was traced in `jax.named_scope("at_most_N_trips")`.
    Any other counts `trips` times if it is outermost, and once if it is inside another loop.
    """
    return list(_walk(_parse(text), "", 1, trips))


def count(text: str, trips: int = 1) -> Counts:
    """The totals of `kernels`."""
    found = kernels(text, trips)
    return Counts(sum(kernel.launches for kernel in found), sum(kernel.bytes for kernel in found))
