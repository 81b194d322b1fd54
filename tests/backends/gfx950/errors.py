"""What the interpreter raises."""


class Unsupported(Exception):
    """The program uses an opcode, modifier or operand that the interpreter does not model."""


class Fault(Exception):
    """The program did something that is wrong on the hardware."""


class OutOfBounds(Fault):
    """An access to a byte that belongs to no tensor argument, or that lies past the workgroup's LDS."""


class MissingWait(Fault):
    """A register or LDS byte was touched while a load into it could still be in flight."""


class Race(Fault):
    """Two waves touched the same LDS byte, one of them writing, with no barrier in between."""
