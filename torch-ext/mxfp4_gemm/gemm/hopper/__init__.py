"""The kernels for NVIDIA Hopper. They use PTX, so no other GPU can run them."""
