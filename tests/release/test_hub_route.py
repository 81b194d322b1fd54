"""Models open through a local build, where only torch, kernels, transformers and what they require are installed."""

import re
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import build
import environment
import mxfp4_gemm as mx
import oracle
from model_kit import CHECKPOINTS, DEVICES, ROOT, quantised_twin, tiny
from outside import needs_module, run_python

pytestmark = [needs_module("kernels"), needs_module("transformers")]

PROGRAM = """
    import copy, importlib.util, pickle, torch, transformers

    for name in "mxfp4_gemm", "mxfp4_transformers", "accelerate", "compressed_tensors":
        assert not importlib.util.find_spec(name), name
    given, results = torch.load("given.pt"), {}

    def run(name, model, tokens):
        assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {given["device"]}
        assert not [key for key, _ in model.named_parameters() if key.endswith(("down_proj", "down_proj.weight"))]
        with torch.no_grad():
            results[name] = model(tokens.to(model.device)).logits.cpu()

    for name, lines in given["pages"].items():
        exec(lines, page := {})
        run(name, page["model"], given["tokens"])
    model = pickle.loads(pickle.dumps(copy.deepcopy(page["model"])))
    model.save_pretrained("packed")
    run("saved", page["mx"].from_pretrained(transformers, "packed", device_map=given["device"]), given["tokens"])
    for folder, tokens in given["folders"].items():
        run(folder, page["mx"].from_pretrained(transformers, folder, device_map=given["device"]), tokens)
    torch.save(results, "results.pt")
"""


def required(names, extras=("",), seen=None):
    """The installed distributions that pip would bring for these."""
    seen = {} if seen is None else seen
    for name in names:
        for found in metadata.distributions(name=name):
            if (found.name, extras) not in seen:
                seen[found.name, extras] = found
                for each in map(Requirement, found.requires or ()):
                    if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
                        required([each.name], ("", *sorted(each.extras)), seen)
    return list(seen.values())


def environment_with(names, folder):
    """A new environment, with links to those distributions' files and no others. Returns its Python."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in required(names):
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(distribution.locate_file(top))
    return environment.interpreter(folder)


def block_of(page, word, device):
    text = (ROOT / page).read_text().replace("{{version}}", "1").replace("{{ repo_id }}", "org/mxfp4-gemm")
    blocks = re.findall(r"```python\n(.*?)```", text, re.S)
    lines = next(block for block in blocks if word in block)
    return lines.replace('"openai/gpt-oss-20b"', '"float"').replace('"cuda"', f'"{device}"')


def error(actual, expected):
    """The median token's, as a router's near tie may fall the other way."""
    return ((actual.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)).median()


@torch.no_grad()
def test_three_lines_open_and_quantise(tmp_path):
    torch.manual_seed(0)
    source, tokens, device = tiny("llama"), torch.arange(3, 27).view(2, 12), DEVICES[-1]
    source.save_pretrained(tmp_path / "float")
    names = "llmcompressor-gptoss", "llmcompressor-mixtral", "quark-a16", "mixed/llmcompressor-fp8dynamic"
    writers = {str(CHECKPOINTS / name): torch.load(CHECKPOINTS / name / "expected.pt") for name in names}
    pages = {page: block_of(page, "from_pretrained", device) for page in ("README.md", "CARD.md")}
    assert all(len([line for line in lines.splitlines() if line]) == 3 for lines in pages.values())
    folders = {folder: saved["input_ids"] for folder, saved in writers.items()}
    torch.save(dict(device=device, tokens=tokens, pages=pages, folders=folders), tmp_path / "given.pt")

    python = environment_with(["torch", "triton", "kernels", "transformers"], tmp_path / "venv")
    local = f"org/mxfp4-gemm={build.build(tmp_path / 'build')}"
    run_python(PROGRAM, cwd=tmp_path, python=python, PYTHONPATH="", LOCAL_KERNELS=local)

    results, rounded = torch.load(tmp_path / "results.pt"), quantised_twin(source)[1](tokens).logits
    expected = dict.fromkeys([*pages, "saved"], rounded) | {name: saved["logits"] for name, saved in writers.items()}
    assert results.keys() == expected.keys()
    assert all(error(results[name], logits) < 0.04 for name, logits in expected.items())
    assert '"compressed-tensors"' in (tmp_path / "packed" / "config.json").read_text()


@needs_module("accelerate")
@torch.no_grad()
def test_transformers_kernel_config_swaps_gpt_osss_experts(tmp_path):
    config = pytest.importorskip("transformers.utils.kernel_config")
    if not hasattr(config, "KERNELS_SUPPORTED_DEVICE_TYPES"):
        pytest.skip("this transformers' KernelConfig has no list of devices to add the CPU to")
    torch.manual_seed(0)
    source, tokens = tiny("gpt_oss"), torch.arange(3, 27).view(2, 12)
    source.save_pretrained(tmp_path / "float")
    for key, weight in source.named_parameters():
        if key.endswith(("gate_up_proj", "down_proj")):
            weight.copy_(oracle.dequantize(*oracle.quantize(weight.mT.contiguous())).mT)
    expected = source(tokens).logits
    mx.quantize_model(source).save_pretrained(tmp_path / "packed")
    lines = block_of("docs/models.md", "KernelConfig", DEVICES[-1])
    program = f"""
        import torch
        from transformers.utils import kernel_config

        kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES.append("cpu")
        exec({lines.replace('"float"', '"packed"')!r})
        torch.save(model(torch.arange(3, 27, device=model.device).view(2, 12)).logits.detach().cpu(), "logits.pt")
        try:
            exec({lines!r})
        except ValueError as error:
            print(error)
    """
    local = f"org/mxfp4-gemm={build.build(tmp_path / 'build')}"
    assert "takes gpt-oss's MXFP4 checkpoints" in run_python(program, cwd=tmp_path, LOCAL_KERNELS=local)
    assert error(torch.load(tmp_path / "logits.pt"), expected) < 0.02


def test_the_choices_reach_the_layers(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    options = dict(quantize_input=True, input_rounding="floor", rounding="rceil", rotation=32, skip=["lm_head", "mlp"])
    transformers = pytest.importorskip("transformers")
    model = mx.from_pretrained(transformers, tmp_path, **options)
    expected = mx.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), **options)
    assert repr(model) == repr(expected)
    assert all(map(torch.equal, model.state_dict().values(), expected.state_dict().values()))


def test_wrong_arguments_are_named(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    with pytest.raises(TypeError, match="expected the transformers module itself"):
        mx.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
    with pytest.raises(TypeError, match="quantization_config is given"):
        mx.from_pretrained(transformers, tmp_path, quantization_config={})
    monkeypatch.setattr(transformers, "__version__", "5.9.0")
    with pytest.raises(ImportError, match="5.9.0; expected 5.17 or later"):
        mx.from_pretrained(transformers, tmp_path)
