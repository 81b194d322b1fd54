"""parallel_load.py RANK STORE FOLDER...: asks for each parallelism as one of two ranks, and prints the errors."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import mxfp4_gemm as mx
import mxfp4_transformers


def error(load, folder, **options):
    try:
        load(folder, **options)
    except ValueError as refusal:
        return str(refusal)


def direct(folder, **options):
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=mxfp4_transformers.Mxfp4GemmConfig(), **options)


def plain(folder, **options):
    state = mx.quantize_model(AutoModelForCausalLM.from_pretrained(folder)).state_dict()
    mx.load_quantized(AutoModelForCausalLM.from_pretrained(folder, **options), state)


def main(rank, store, *folders):
    dist.init_process_group("gloo", init_method=Path(store).as_uri(), rank=int(rank), world_size=2)
    errors = [
        error(load, folder, **options)
        for folder in folders
        for load in (mxfp4_transformers.from_pretrained, direct)
        for options in (
            {"tp_plan": "auto"},
            {"distributed_config": DistributedConfig(tp_size=2)},
            {"distributed_config": DistributedConfig(tp_size=2, enable_expert_parallel=True)},
        )
    ]
    errors.append(error(plain, folders[0], distributed_config=DistributedConfig(tp_size=2)))
    print(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
