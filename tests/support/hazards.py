"""Three faults that only the machine code shows. Each function returns the instructions that are at fault."""

import re

from support.machine_code import shortest_loop

_GLOBAL_ACCESSES = {"LDG", "STG", "LD", "ST", "ATOMG", "ATOM", "RED", "REDG", "LDGSTS", "UTMALDG", "UTMASTG", "UBLKCP"}
_WRITE_NO_REGISTER = {"STS", "STG", "ST", "BAR", "WARPSYNC", "R2UR", "R2P", "NANOSLEEP", "BRX", "RET"}


def late_weight_loads(instructions):
    """Loads of a GEMV's packed tile that are issued only after a wait for memory, and so cost a second trip there."""

    def reads_weight(instruction):
        return instruction.name == "LDG" and ".NA" in instruction.opcode

    loop, pending = shortest_loop(instructions, reads_weight), 0
    for index, instruction in enumerate(loop):
        if instruction.awaits & pending:
            return list(filter(reads_weight, loop[index:]))
        if instruction.name == "LDG" and instruction.sets is not None:
            pending |= 1 << instruction.sets
    raise AssertionError("the loop never waits for its loads")


def writes_to_registers_in_flight(instructions):
    """Writes to the A operand or the sums of a wgmma that no wait has retired yet, on any path through the kernel.

    A state is the registers of each committed group, oldest first, and then those of the open one.
    """
    faults = set()

    def step(instruction, groups):
        if instruction.name.endswith("GMMA"):
            groups = (*groups[:-1], groups[-1] | _wgmma_registers(instruction))
            return (*groups, frozenset()) if "gsb0" in instruction.operands else groups
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            return groups[-1 - int(instruction.operands.split()[-1], 16) :]
        if any(group & _written(instruction) for group in groups):
            faults.add(instruction)
        return groups

    _walk(instructions, (frozenset(),), step)
    return list(faults)


def accesses_before_the_previous_kernel_ends(instructions):
    """Accesses to global memory that some path reaches without passing griddepcontrol.wait. Prefetches are harmless.

    Letting the next kernel start counts too, since that may load what the kernels before this one wrote.
    """
    faults = set()

    def step(instruction, has_waited):
        if instruction.name in {*_GLOBAL_ACCESSES, "PREEXIT"} and not has_waited:
            faults.add(instruction)
        return has_waited or (instruction.name == "ACQBULK" and not instruction.is_predicated)

    _walk(instructions, False, step)
    return list(faults)


def _walk(instructions, state, step):
    """Calls step(instruction, state), which returns the next state, for every state that reaches an instruction."""
    waiting, seen = [(0, state)], set()
    while waiting:
        index, state = place = waiting.pop()
        if place in seen or index == len(instructions):
            continue
        seen.add(place)
        assert len(seen) < 100 * len(instructions), "the states do not repeat, so some loop never waits"
        instruction = instructions[index]
        state = step(instruction, state)
        if instruction.target is not None:
            waiting.append((instruction.target, state))
        if instruction.is_predicated or instruction.name not in ("BRA", "EXIT", "RET"):
            waiting.append((index + 1, state))


def _registers(operand, count):
    match = re.match(r"R(\d+)", operand.strip())
    return frozenset(range(int(match[1]), int(match[1]) + count)) if match else frozenset()


def _wgmma_registers(instruction):
    sums, a, *_ = instruction.operands.split(",")
    return _registers(sums, int(re.search(r"64x(\d+)x", instruction.opcode)[1]) // 2) | _registers(a, 4)


def _written(instruction):
    if instruction.name in _WRITE_NO_REGISTER:
        return frozenset()
    modifiers, operands = instruction.opcode.split(".")[1:], instruction.operands.split(",")
    is_pair = {"64", "WIDE"} & set(modifiers) or (instruction.name == "CS2R" and "32" not in modifiers)
    # These name a predicate first, and their result second.
    is_second = instruction.name in ("SHFL", "LOP3") and operands[0].startswith("P")
    return _registers(operands[is_second], 4 if "128" in modifiers else 2 if is_pair else 1)
