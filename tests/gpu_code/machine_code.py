"""Counts what the hot code of a compiled kernel holds, from its disassembly."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

_TOOLS = triton.knobs.nvidia
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?);")
_INSTRUCTION_BYTES = 16


class Instruction(NamedTuple):
    opcode: str
    is_conditional: bool
    target: int | None  # the index of the instruction that a branch goes to


def _output(tool, *options, content, suffix):
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        Path(file.name).write_bytes(content)
        environment = os.environ | {"NVDISASM_PATH": str(Path(_TOOLS.nvdisasm.path).parent)}
        command = [tool.path, *options, file.name]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=environment)


def disassemble(cubin, *options):
    """The sm_90 instructions in a cubin or a library."""
    return parse(_output(_TOOLS.cuobjdump, "-sass", "-arch", "sm_90", *options, content=cubin, suffix=".cubin"))


def parse(listing):
    code = []
    for _, predicate, opcode, operands in _LINE.findall(listing):
        target = int(operands.split("0x")[-1], 16) // _INSTRUCTION_BYTES if opcode.startswith("BRA") else None
        is_conditional = bool(predicate) or (target is not None and "," in operands)
        code.append(Instruction(opcode, is_conditional, target))
    return code


def resources(cubin):
    """A thread's registers, and the bytes on its stack."""
    usage = _output(_TOOLS.cuobjdump, "-res-usage", content=cubin, suffix=".cubin")
    return int(re.search(r"REG:(\d+)", usage)[1]), int(re.search(r"STACK:(\d+)", usage)[1])


def serialises_wgmma(ptx):
    """Whether ptxas waits for each matrix instruction before it starts the next. Triton hides its warning."""
    if "wgmma" not in ptx:
        return False
    log = _output(_TOOLS.ptxas, "-v", "--gpu-name=sm_90a", "-o", os.devnull, content=ptx.encode(), suffix=".ptx")
    return "Potential Performance Loss" in log


def shortest_path(code, first, ends):
    """The opcodes on the shortest way from one instruction to any of `ends`.

    Kernels branch to do more at an edge, such as masking a last tile, so this is the way that most tiles take.
    """
    paths = {first: ()}
    finished = []
    for index in range(first, max(ends) + 1):
        if index not in paths:
            continue
        opcode, is_conditional, target = code[index]
        path = (*paths.pop(index), opcode)
        if index in ends:
            finished.append(path)
        successors = [] if target is None else [target]
        if is_conditional or (target is None and opcode != "EXIT"):
            successors.append(index + 1)
        for successor in successors:
            if successor > index and (successor not in paths or len(path) < len(paths[successor])):
                paths[successor] = path
    return min(finished, key=len, default=())


def loops(code):
    """The opcodes of one turn of each loop."""
    backward = [(each.target, index) for index, each in enumerate(code) if each.target is not None]
    return [shortest_path(code, first, {last}) for first, last in backward if first < last]


def hot_code(code):
    """The opcodes of one turn of each loop or, if there is no loop, of one run of the kernel."""
    exits = {index for index, each in enumerate(code) if each.opcode == "EXIT" and not each.is_conditional}
    return [opcode for loop in loops(code) for opcode in loop] or shortest_path(code, 0, exits)


def softmax_loop(code):
    """The opcodes of one turn of the innermost loop that takes exponentials."""
    return min((loop for loop in loops(code) if "MUFU.EX2" in loop), key=len)


def narrow_loads(opcodes):
    """How many loads from global memory fetch 16 bits."""
    return sum(opcode.startswith("LDG.") and ("U16" in opcode or "S16" in opcode) for opcode in opcodes)


def generic_accesses(code):
    """How many loads and stores must find out at run time which memory their address is in."""
    return sum(each.opcode.split(".")[0] in ("LD", "ST") for each in code)
