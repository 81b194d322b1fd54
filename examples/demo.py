"""Build the package, load it through `kernels`, and multiply by a weight matrix from a small language model."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from kernels import get_kernel

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))

import build

TOKENS = 16
# The repository, the tensor, and whether it is stored as (K, N).
WEIGHTS = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.0.mlp.up_proj.weight", False),
    ("openai-community/gpt2", "h.0.mlp.c_fc.weight", True),
]


def load() -> ModuleType:
    """Load the package as from the hub, with a fresh build in the hub's place."""
    general = build.read_config(build.ROOT)["general"]
    repo = general["hub"]["repo-id"]
    os.environ["LOCAL_KERNELS"] = f"{repo}={build.build()}"
    return get_kernel(repo, version=general["version"], trust_remote_code=True)


def download(repo: str, file: str) -> str:
    """Return the path of a file from the hub, fetching it unless it is cached."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repo, file), str):
        return cached
    # With no network this raises at once, where the download would go on retrying.
    get_hf_file_metadata(hf_hub_url(repo, file))
    return hf_hub_download(repo, file)


def fetch_weight() -> tuple[str, torch.Tensor]:
    """Return a description and an (N, K) matrix: the first model's that can be had, or else a random one."""
    for repo, name, transposed in WEIGHTS:
        print(f"Fetching {repo} ...", flush=True)
        try:
            from safetensors import safe_open

            with safe_open(download(repo, "model.safetensors"), framework="pt") as checkpoint:
                weight = checkpoint.get_tensor(name)
        except Exception as error:  # Each HTTP client that huggingface_hub has used raises errors of its own.
            print(f"  not available ({type(error).__name__})")
        else:
            return f"{name} of {repo}", weight.T if transposed else weight
    return "random, since no model could be fetched", torch.randn(1536, 576) * 0.02


def median_seconds(call: Callable[[], torch.Tensor], device: torch.device) -> float:
    """Time whole calls, as the host sees them."""
    times = []
    for _ in range(21):
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def relative_error(result: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> float:
    """Compare `result` with x @ weight.T in float64."""
    exact = x.double() @ weight.double().T
    return float((result.double() - exact).norm() / exact.norm())


def main() -> None:
    torch.manual_seed(0)
    mx = load()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    description, weight = fetch_weight()
    weight = weight.to(device, torch.bfloat16)
    n, k = weight.shape
    x = torch.randn(TOKENS, k, device=device, dtype=torch.bfloat16)

    w, w_scales = mx.quantize(weight)
    y = mx.gemm_a16wfp4(x, w, w_scales)

    kernel_error = relative_error(y, mx.dequantize(*mx.quantize(x)), mx.dequantize(w, w_scales))
    seconds = median_seconds(lambda: mx.gemm_a16wfp4(x, w, w_scales), device)
    print()
    print(f"weight   {description}")
    print(f"size     {weight.nbytes:,} bytes in bf16, {w.nbytes + w_scales.nbytes:,} in MXFP4")
    print(f"product  gemm_a16wfp4, M={TOKENS} N={n} K={k}. It is W4A4: x is quantised to MXFP4 too")
    print(f"backend  {mx.backends.name_for(x.device)}")
    print(f"error    {kernel_error:.2%} against float64 on the quantised operands (the result's rounding to bf16)")
    print(f"         {relative_error(y, x, weight):.2%} against the unquantised product (the cost of four bits)")
    print(f"time     {seconds * 1e6:,.0f} us a call, host overhead included")


if __name__ == "__main__":
    main()
