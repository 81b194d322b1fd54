"""A diffusers model that `quantize_model` has packed saves, and opens again with the same results."""

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import DEVICES, assert_same_state, error, library, quantised_twin

diffusers = library("diffusers")
HEADS = dict(num_layers=1, attention_head_dim=32, num_attention_heads=2)


def flux():
    sizes = dict(in_channels=32, joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12))
    floats = dict(hidden_states=(1, 6, 32), encoder_hidden_states=(1, 3, 32), pooled_projections=(1, 32), timestep=(1,))
    shapes = floats | dict(img_ids=(6, 3), txt_ids=(3, 3))
    inputs = {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    return diffusers.FluxTransformer2DModel(num_single_layers=1, **HEADS, **sizes).bfloat16().eval(), inputs


def dit():
    """Its positions are a buffer that is not saved."""
    model = diffusers.DiTTransformer2DModel(sample_size=8, **HEADS).bfloat16().eval()
    labels = torch.tensor([3])
    return model, dict(hidden_states=torch.randn(1, 4, 8, 8).bfloat16(), timestep=labels, class_labels=labels)


@torch.no_grad()
def result(model, inputs):
    return model(**{name: tensor.to(model.device) for name, tensor in inputs.items()})[0].flatten(1).cpu()


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("make", [flux, dit])
def test_a_saved_model_opens_as_the_rounded_one(make, place, tmp_path):
    torch.manual_seed(0)
    model, inputs = make()
    state, rounded = quantised_twin(model)
    mx.quantize_model(model, skip=()).save_pretrained(tmp_path, max_shard_size="30KB", variant="small")
    opened = mx.from_pretrained(diffusers, tmp_path, variant="small", device_map=place)
    assert type(opened) is type(model) and opened.device.type == place and torch.get_default_dtype() == torch.float32
    assert_same_state(opened.state_dict(), state)
    assert error(result(opened, inputs), result(rounded, inputs)) < 0.03


def test_a_pipelines_model_keeps_its_products_and_dtypes(tmp_path):
    model, first, second = dit()[0], tmp_path / "first", tmp_path / "second"
    model.transformer_blocks[0].norm1.emb.class_embedder.embedding_table.half()
    mx.quantize_model(model, quantize_input=True, rotation=32, skip=["ff"])
    mx.quantize_model(model, quantize_input="fp8")
    diffusers.DiTPipeline(model, diffusers.AutoencoderKL(), diffusers.DDIMScheduler()).save_pretrained(first)
    with pytest.raises(ValueError, match="Unknown quantization type, got mxfp4-gemm"):
        diffusers.DiffusionPipeline.from_pretrained(first)

    opened = mx.from_pretrained(diffusers, first, subfolder="transformer")
    diffusers.DiffusionPipeline.from_pretrained(first, transformer=opened).save_pretrained(second)
    again = mx.from_pretrained(diffusers, second / "transformer")
    assert repr(again) == repr(model) and "'fp8'" in repr(again) and "quantize_input=True" in repr(again)
    assert_same_state(again.state_dict(), model.state_dict())


def test_what_cant_be_followed_is_refused(tmp_path):
    dit()[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no MXFP4 weight.* quantize_model"):
        mx.from_pretrained(diffusers, tmp_path)
    for options in {"skip": ()}, {"dtype": torch.float16}:
        with pytest.raises(TypeError, match=f"{next(iter(options))} is not for a diffusers model"):
            mx.from_pretrained(diffusers, tmp_path, **options)
