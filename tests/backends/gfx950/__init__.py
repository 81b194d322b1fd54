"""An interpreter for gfx950 machine code, and the tests that run the package's kernels in it."""
