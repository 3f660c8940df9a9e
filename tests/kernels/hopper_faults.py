"""Find, in a Hopper binary's disassembly, the two faults that ptxas 12 is known to put around HGMMA.

It can build a shared-memory descriptor from a uniform register that was never written, and it can reuse a
register while an asynchronous product still needs it (triton-lang/triton#9433).
"""

import re

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?(\S+)\s*(.*?)\s*;")


def written(op, operands):
    first = re.match(r"(?:U?P[\dT], )?(U?R)(\d+)" if re.match("SHFL|U?LOP3", op) else r"(U?R)(\d+)", operands)
    if not first:
        return set()
    count = 1
    if product := re.match(r"HGMMA.64x(\d+)", op):
        count = int(product[1]) // 2
    elif re.search(r"\.128|LDSM.*\.4", op):
        count = 4
    elif re.search(r"\.64|WIDE|CS2R|LDSM.*\.2", op):
        count = 2
    return {f"{first[1]}{int(first[2]) + i}" for i in range(count)}


def hopper_faults(code):
    """The faulty instructions, found by following every path through the program."""
    program, labels = [], {}
    for line in code.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(program)
        elif instruction := INSTRUCTION.match(line):
            program.append(instruction.groups())

    faults, seen = set(), set()
    paths = [(0, frozenset(), frozenset())]
    while paths:
        state = at, defined, busy = paths.pop()
        if state in seen or at == len(program):
            continue
        seen.add(state)
        condition, op, operands = program[at]
        writes = written(op, operands)
        reads = set(re.findall(r"UR\d+", operands.partition(",")[2] if writes else operands))
        if op.startswith("HGMMA"):
            descriptor = int(re.search(r"gdesc\[UR(\d+)", operands)[1])
            left = re.match(r"R\d+, R(\d+)", operands)
            reads = {f"UR{descriptor + i}" for i in range(2 if left else 0, 4)}
            busy |= writes | ({f"R{int(left[1]) + i}" for i in range(4)} if left else set())
        elif op.startswith("WARPGROUP.DEPBAR") and operands.endswith("0x0"):
            busy = frozenset()
        elif writes & busy:
            faults.add(f"in use: {op} {operands}")
        if reads - defined:
            faults.add(f"never written: {op} {operands}")
        defined |= {register for register in writes if register.startswith("U")}

        if op.startswith("BRA"):
            paths.append((labels[re.search(r"\.L_x_\d+", operands)[0]], defined, busy))
        if condition or op not in ("BRA", "EXIT") or "P" in operands:
            paths.append((at + 1, defined, busy))
    return sorted(faults)
