"""What SGLang's wheel, which is built for GPUs, needs to run on a CPU."""

import importlib.abc
import importlib.machinery
import multiprocessing
import sys
from unittest import mock

import torch

# SGLang imports these whatever the model and the device.
ABSENT = "torchvision", "sgl_kernel"


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="0.29.0")

    def exec_module(self, module):
        pass


def attention_with_sinks(backend, q, k, v, layer, batch, *_, sinks, **__):
    """For one request at a time. A sink is a key with a score and no value."""
    cache = vars(layer).setdefault("seen", torch.zeros(2, 64, layer.tp_k_head_num, layer.qk_head_dim))
    places, window = batch.positions.long(), layer.sliding_window_size
    cache[:, places] = torch.stack([k, v]).float().view(2, len(q), *cache.shape[2:])
    keys, values = cache.repeat_interleave(layer.tp_q_head_num // layer.tp_k_head_num, dim=2)
    scores = torch.einsum("qhd,khd->hqk", q.float().view(len(q), *keys.shape[1:]), keys) * layer.scaling
    ago = places[:, None] - torch.arange(len(keys))
    scores = scores.masked_fill((ago < 0) | (ago > window) & (window > 0), -torch.inf)
    shares = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], dim=-1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", shares, values).flatten(1).to(q.dtype)


def supply_attention_with_sinks():
    from sglang.srt.arg_groups import model_hook
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    model_hook.attention_backends_of = lambda settings: ("triton", "triton")  # gpt-oss's check, which this now passes
    TorchNativeAttnBackend.forward_extend = TorchNativeAttnBackend.forward_decode = attention_with_sinks


def supply_fp8():
    import cases
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod

    Fp8LinearMethod.process_weights_after_loading = lambda method, layer: None
    Fp8LinearMethod.apply = cases.fp8_linear


def install():
    sys.meta_path.append(Absent())
    torch.compiler.set_stance("force_eager")  # SGLang compiles small functions, which only takes time
    sys.modules["vllm"] = None  # SGLang would use some of its ops
    # Its processes then import nothing again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
