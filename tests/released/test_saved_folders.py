"""The folders in 1.1.0/ are from that version's `save_pretrained`. Never edit them: every release must open them."""

from pathlib import Path

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import DEVICES, error
from test_configs import built, tensors

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
FOLDERS = Path(__file__).parent / "1.1.0"


def plain(folder):
    return mx.load_quantized(built(folder), tensors(folder))


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("opened", [integration.from_pretrained, plain])
@pytest.mark.parametrize("name", ["gpt-oss-all", "llama-rotated", "own-keys", "qwen3-moe-w4a8"])
@pytest.mark.filterwarnings("ignore:this save is not in")
@torch.no_grad()
def test_it_gives_its_logits_before_and_after_another_save(name, opened, place, tmp_path):
    expected, model = torch.load(FOLDERS / name / "expected.pt"), opened(FOLDERS / name).to(place)
    model.save_pretrained(tmp_path)
    for each in model, opened(tmp_path):
        assert error(each.cpu()(expected["input_ids"]).logits, expected["logits"]) < 0.01
