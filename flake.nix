{
  description = "MXFP4 matrix multiplication for PyTorch, in Triton";

  # docs/publishing.md says how to move this pin.
  inputs.kernel-builder.url = "github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
    };
}
