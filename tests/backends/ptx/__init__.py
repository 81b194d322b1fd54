"""An interpreter of PTX, with which NVIDIA's kernels run on a CPU as each Triton compiles them.

It sees nothing of what ptxas then does, and its tensor cores round no sums below fp32.
"""
