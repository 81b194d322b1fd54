"""The main kernel of every GPU without one of its own, in plain Triton. Only the decode differs between vendors.

`amd.py` and `nvidia.py` have the same five functions, and `operands.py` chooses between them:

    load_row_scales     for fp16 and FP8, what each row of the weights is divided by, in the form that `load` takes
    load                a step's weights, still packed
    decode              from those, the operand of one of the step's products. It may be a power of two off
    restore             which this puts back, in the sums
    columns             those of the step's x that meet that operand's
"""
