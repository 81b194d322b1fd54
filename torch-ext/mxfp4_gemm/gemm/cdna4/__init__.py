"""The kernels for gfx950. They use its FP4 instructions, so no other GPU can run them."""
