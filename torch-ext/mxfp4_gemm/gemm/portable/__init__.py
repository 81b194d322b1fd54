"""The main kernel of every GPU without one of its own, in plain Triton. Only the decode differs between vendors.

`amd.py` and `nvidia.py` have the same four functions, and `operands.py` chooses between them:

    load_row_scales     for fp16, what each row of the weights is divided by, in the shape that `load` takes
    load                a step's weights, still packed
    decode              from those, one nibble of each 16-bit word, as an operand. It may be a power of two off
    restore             which this puts back, in the sums
"""
