"""An entry for GPU MODE's amd-mxfp4-mm task, whose harness calls `custom_kernel`. It needs the package installed."""

import torch

import mxfp4_gemm


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """W4A4: quantises bf16 A (M, K) to MXFP4 and multiplies it by B (N, K), transposed. The result is bf16 (M, N).

    `data` is (A, B, B_q, B_shuffle, B_scale_sh). The last two are B's MXFP4 data and scales, both shuffled.
    """
    a, _, _, b_shuffled, b_scales = data
    # The `_preshuffle` functions take the same bytes with 16 rows of data, and 32 of scales, in each row.
    w = b_shuffled.view(torch.uint8).view(-1, 16 * b_shuffled.shape[1])
    w_scales = b_scales.view(torch.uint8).view(-1, 32 * b_scales.shape[1])
    return mxfp4_gemm.gemm_a16wfp4_preshuffle(a, w, w_scales)
