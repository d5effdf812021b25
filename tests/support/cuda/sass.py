"""Reads a kernel's machine code (SASS), and finds what it does too early: before a `wgmma` or a kernel has ended.

Hopper's `wgmma`, which is `HGMMA` or `QGMMA` here, is asynchronous. It may read the registers of its first operand
until its group has been waited for, and PTX leaves undefined what happens if they change before that.
"""

import re
import struct
import subprocess
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from triton import knobs

LINE = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@!?U?P\w+ +)?([\w.]+) *(.*?) *;")
INSTRUCTION_BYTES = 16
OPERAND_REGISTERS = 4
SHF_EXECINSTR = 4
NO_RESULT = "ST", "RED.", "REDG", "LDGSTS", "BAR", "WARPSYNC", "NANOSLEEP"  # A register that they name first is read.
TWO_RESULTS = "SHFL", "LOP3", "ATOM", "MATCH"  # They may name a predicate before their register.


class Instruction(NamedTuple):
    is_conditional: bool
    operation: str
    operands: list[str]


def disassemble(cubins):
    """The code of each of these Hopper kernels. One run of the tool reads them all, since it is slow to start."""
    texts = list(map(text_section, cubins))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(texts))
        code = parse(subprocess.check_output([knobs.nvidia.nvdisasm.path, "--binary", "SM90a", file.name], text=True))
    spans = pairwise(accumulate(map(len, texts), initial=0))
    return [{address: code[address] for address in range(*span, INSTRUCTION_BYTES)} for span in spans]


def text_section(elf):
    """The one executable section of a 64-bit ELF file."""
    table, header_bytes, count = struct.unpack_from("<40xQ10xHH", elf)
    headers = (struct.unpack_from("<8xQ8xQQ", elf, table + number * header_bytes) for number in range(count))
    [text] = (elf[start : start + size] for flags, start, size in headers if flags & SHF_EXECINSTR)
    return text


def parse(listing):
    """The instructions, by address."""
    return {
        int(address, 16): Instruction(bool(guard), operation, operands.split(", "))
        for address, guard, operation, operands in LINE.findall(listing)
    }


def wgmma_hazards(code):
    """The addresses of each unsafe write, and of the `wgmma` that it races with."""
    assert any("GMMA" in each.operation for each in code.values()), "no wgmma was recognized"
    return sorted(
        (other, address)
        for address, each in code.items()
        if "GMMA" in each.operation and (read := registers(each.operands[1], OPERAND_REGISTERS))
        for other in while_pending(code, address)
        if read & written(code[other])
    )


def while_pending(code, first):
    """Every instruction that can run, on any path, between a `wgmma` and the wait that ends it.

    `gsb0` closes a group, and a wait leaves so many of the newest groups pending. So the walk counts closed groups.
    """
    limits = [int(each.operands[1], 16) for each in code.values() if is_wait(each)]
    past_all, seen = max(limits, default=0) + 1, set()
    paths = [(first + INSTRUCTION_BYTES, int(closes_group(code[first])))]
    while paths:
        address, groups = state = paths.pop()
        each = code[address]
        if state in seen or (is_wait(each) and not each.is_conditional and groups > int(each.operands[1], 16)):
            continue
        seen.add(state)
        paths += [(after, min(groups + closes_group(each), past_all)) for after in successors(address, each)]
    return {address for address, _ in seen}


def before_the_inputs(code):
    """The operations that can run, on any path, before `griddepcontrol.wait`, which is ACQBULK here."""
    seen, paths = set(), [min(code)]
    while paths:
        each = code[address := paths.pop()]
        if address not in seen and (each.operation != "ACQBULK" or each.is_conditional):
            seen.add(address)
            paths += successors(address, each)
    return {code[address].operation.partition(".")[0] for address in seen}


def is_wait(instruction):
    return instruction.operation.startswith("WARPGROUP.DEPBAR")


def closes_group(instruction):
    return "GMMA" in instruction.operation and "gsb0" in instruction.operands


def successors(address, instruction):
    is_conditional, operation, operands = instruction
    name, following = operation.partition(".")[0], [address + INSTRUCTION_BYTES]
    assert name not in ("CALL", "RET", "BRX", "JMP", "JMX"), f"the walk cannot follow {operation} at {address:#x}"
    if name == "BRA":
        return [int(operands[-1], 16), *following * (is_conditional or len(operands) > 1)]
    return following * (is_conditional or name != "EXIT")


def written(instruction):
    _, operation, operands = instruction
    if operation.startswith(NO_RESULT):
        return set()
    is_second = operation.startswith(TWO_RESULTS) and operands[0].startswith("P")
    return registers(operands[is_second], result_width(operation))


def result_width(operation):
    """In registers."""
    name, *modifiers = operation.split(".")
    if "GMMA" in name:
        return int(modifiers[0].split("x")[1]) // 2
    if name == "LDSM" and modifiers[-1].isdigit():
        return int(modifiers[-1])
    if "MMA" in name or "128" in modifiers:
        return 4
    return 2 if {"64", "WIDE"} & {*modifiers} or operation == "CS2R" else 1


def registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.\w+)*", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
