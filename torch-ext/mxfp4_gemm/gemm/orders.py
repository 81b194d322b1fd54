"""The orders in which passes leave x's columns, so that they meet the weights as a decode yields them."""

import triton
import triton.language as tl


@triton.jit
def in_order(tile: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Rearranges each run of 128 columns, unless ORDER is None."""
    RUNS: tl.constexpr = tile.numel // 128
    if ORDER == "raw":
        # (run, block, word, half of the word, nibble) -> (run, word, nibble, block, half)
        tile = tile.reshape(RUNS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(tile.shape)
    elif ORDER == "fp8":
        # (run, block, nibble, word, half) -> (run, word, half, block, nibble)
        tile = tile.reshape(RUNS, 4, 4, 4, 2).permute(0, 3, 4, 1, 2).reshape(tile.shape)
    elif ORDER == "nibbles":
        # (run, half of a word, nibble) -> (run, nibble, half of a word)
        tile = tile.reshape(RUNS, 32, 4).permute(0, 2, 1).reshape(tile.shape)
    elif ORDER == "bytes":
        # (run, block, byte, nibble, half of a word) -> (run, nibble, block, half of a word, byte)
        tile = tile.reshape(RUNS, 4, 2, 2, 8).permute(0, 3, 1, 4, 2).reshape(tile.shape)
    return tile
