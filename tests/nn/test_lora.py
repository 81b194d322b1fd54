"""peft trains adapters on frozen MXFP4 weights."""

import copy

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import M, assert_same_state, error, library, llama, quantised_twin


def with_adapters(model, **options):
    peft = library("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **options))


@pytest.mark.parametrize("quantize_input", [False, True])
def test_a_few_steps_lower_the_loss(place, quantize_input, tmp_path):
    base = mx.quantize_model(llama().to(place), quantize_input=quantize_input)
    frozen, tokens = copy.deepcopy(base), torch.randint(96, (1, M)).to(place)
    model = with_adapters(base).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=3e-3)
    losses = []
    for _ in range(8):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.85 * losses[0]

    model.eval().save_pretrained(tmp_path)
    reloaded = library("peft").PeftModel.from_pretrained(copy.deepcopy(frozen), tmp_path)
    assert torch.equal(reloaded(tokens).logits, model(tokens).logits)
    assert_same_state(model.unload().state_dict(), frozen.state_dict())


def test_the_adapters_get_the_float_models_gradients():
    model, tokens = llama(), torch.randint(96, (1, M))
    twin = quantised_twin(model)[1].double()
    adapted = [with_adapters(base, init_lora_weights=False) for base in (mx.quantize_model(model), twin)]
    gradients = []
    for each in adapted:
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        gradients.append(torch.autograd.grad(each(tokens, labels=tokens).loss, trained))
    assert len(gradients[0]) == 2 * 7 * 2
    assert max(error(ours.view(1, -1), exact.view(1, -1)) for ours, exact in zip(*gradients, strict=True)) < 0.05


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_raises_and_leaves_the_weights(safe_merge):
    base = mx.quantize_model(llama())
    before = copy.deepcopy(base.state_dict())
    model = with_adapters(base, init_lora_weights=False)
    with pytest.raises(RuntimeError):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same_state(model.unload().state_dict(), before)
