"""Runs a grid. A block's warpgroups take turns, and each goes as far as it can, so that a missing barrier shows."""

import itertools

import numpy as np

from gfx950.errors import Fault, Unsupported

from . import arithmetic, matrix, source, transfer
from .state import WARP, WARPGROUP, Block, Warpgroup


def _trap(group, modifiers):
    raise Fault("the kernel trapped")


_INSTRUCTIONS = arithmetic.INSTRUCTIONS | transfer.INSTRUCTIONS | matrix.INSTRUCTIONS | {"trap": _trap}
_NO_EFFECT = {"createpolicy", "fence", "griddepcontrol", "pmevent", "prefetch", "setmaxnreg"}
# The threads that must all have come to an instruction.
_TOGETHER = dict.fromkeys(("bar", "barrier", "elect", "ldmatrix", "mma", "redux", "shfl", "stmatrix", "vote"), WARP)
_TOGETHER["wgmma"] = WARPGROUP
_IDLE_TURNS = 64  # in which nothing changes, before it counts as a deadlock


def _are_together(group, threads, count):
    here, all_there_are = (each.reshape(-1, count) for each in (threads, group.alive))
    return (here == all_there_are)[here.any(1)].all()


def _execute(group, instruction):
    try:
        if instruction.name not in _INSTRUCTIONS:
            raise Unsupported("an opcode")
        _INSTRUCTIONS[instruction.name](group, instruction.modifiers, *instruction.operands)
    except Exception as error:
        error.add_note(instruction.text[:300])
        raise


def _advance(group, instructions, place):
    """Runs the threads that are at `place`, until they part, wait, or meet others. Returns whether they moved on."""
    threads = (group.places == place) & group.alive & ~group.asleep
    meeting, whole, start = set(group.places[group.alive & ~threads].tolist()), bool(threads.all()), place
    group.yields = False
    while True:
        guard, name, _, operands, _ = instruction = instructions[place]
        if not whole and name in _TOGETHER and not _are_together(group, threads, _TOGETHER[name]):
            group.places[threads] = place
            return place != start
        group.active = threads & group.read(guard, "pred") if guard else threads
        group.is_whole, place = whole and not guard, place + 1
        if name in ("bra", "ret"):
            group.places[threads] = place
            if name == "bra":
                group.places[group.active] = operands[-1]
            else:
                group.alive = group.alive & ~group.active
            return True
        if name not in _NO_EFFECT and (not guard or group.active.any()):
            _execute(group, instruction)
        if group.yields or place in meeting or (name.startswith("bar") and (group.asleep & threads).any()):
            group.places[threads] = place
            return True


def _take_turn(group, instructions):
    """The threads that are furthest behind go first, so that they catch up with the others."""
    stuck = set()
    while places := set(group.places[group.alive & ~group.asleep].tolist()) - stuck:
        moved = _advance(group, instructions, place := min(places))
        if group.yields:
            return
        stuck = set() if moved else stuck | {place}


def run(ptx, grid, arguments, memory, threads, shared_bytes):
    """The blocks run one after another, as a kernel may wait only for those before it."""
    kernel = source.parse(ptx)
    # Triton adds pointers to scratch of its own, which these kernels don't use.
    parameters = dict(itertools.zip_longest(kernel.parameters, arguments, fillvalue=0))
    sizes = {f"%nctaid.{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    for z, y, x in np.ndindex(*grid[::-1]):
        block = Block(memory, parameters, sizes | {"%ctaid.x": x, "%ctaid.y": y, "%ctaid.z": z}, threads, shared_bytes)
        groups, idle = [Warpgroup(block, first) for first in range(0, threads, WARPGROUP)], 0
        while groups := [group for group in groups if group.alive.any()]:
            before = block.changes
            with np.errstate(all="ignore"):
                for group in groups:
                    _take_turn(group, kernel.instructions)
            if (idle := (idle + 1) * (block.changes == before)) > _IDLE_TURNS:
                raise Fault("the block waits for ever")
