"""The Triton kernels. Nothing here imports torch or knows about devices."""
