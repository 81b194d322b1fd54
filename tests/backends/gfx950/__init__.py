"""An interpreter for gfx950 and gfx942 machine code, and the tests that run the package's kernels in it."""
