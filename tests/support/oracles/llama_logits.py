"""Run folders of shards in Meta's llama-models, one process per shard, and save their logits.

Usage: llama_logits.py WORK, where WORK holds tokens.pt and cases.json.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import torch
from fairscale.nn.model_parallel.initialize import initialize_model_parallel
from fairscale.nn.model_parallel.layers import ParallelEmbedding
from llama_models.checkpoint import maybe_reshard_state_dict
from llama_models.llama3 import model as llama
from llama_models.llama3.args import ModelArgs

LLAMA2_KEYS = "dim n_layers n_heads n_kv_heads vocab_size multiple_of ffn_dim_multiplier norm_eps"


def load_fp8(model, folder):
    """Convert a model with Meta's FP8 loader, with a float product for its two GPU kernels."""
    unused = SimpleNamespace(Int8DynActInt4WeightLinear=object, CrossAttentionTransformer=object)
    for name in (
        "torchao.quantization.GPTQ",
        "llama_models.llama3.multimodal.model",
        "fbgemm_gpu",
        "fbgemm_gpu.experimental.gen_ai",
    ):
        sys.modules[name] = unused
    from llama_models.llama3.quantization.loader import convert_to_fp8_quantized_model

    def product(inputs, codes, input_scale, scale, use_fast_accum):
        assert scale.dtype == torch.float32 and scale.shape == codes.shape[:1]
        return inputs @ (codes.float() * scale[:, None]).T

    torch.ops.fbgemm.quantize_fp8_per_row = lambda inputs, *_: (inputs, None)
    torch.ops.fbgemm.f8f8bf16_rowwise = product
    return convert_to_fp8_quantized_model(model, str(folder))


def run_rank(work, name, case, rank):
    """Run one model-parallel process of a case. The first rank saves the logits."""
    folder = Path(case["folder"])
    world = case["processes"]
    store = torch.distributed.FileStore(str(work / f"{name}.store"), world)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=world)
    initialize_model_parallel(world)
    params = json.loads((folder / "params.json").read_text())
    if case["llama2"]:  # Llama 2's code is on no package index, so we apply its differences.
        assert params.keys() <= set(LLAMA2_KEYS.split())
        params["rope_theta"] = 10000.0
        llama.VocabParallelEmbedding = ParallelEmbedding
    tokens = torch.load(work / "tokens.pt")
    args = ModelArgs(max_seq_len=tokens.shape[1], max_batch_size=1, **params)
    state = maybe_reshard_state_dict(sorted(folder.glob("*.pth")), args.n_kv_heads)
    torch.set_default_dtype(torch.float32)  # That call has changed it.
    model = llama.Transformer(args)
    model.load_state_dict(state, strict=True)
    if case["fp8"]:
        model = load_fp8(model, folder)
    logits = model(tokens, 0)
    if rank == 0:
        torch.save(logits, work / f"{name}.pt")
    torch.distributed.barrier()


def main(work):
    fork = multiprocessing.get_context("fork")  # With a fork, torch is imported only once.
    for name, case in json.loads((work / "cases.json").read_text()).items():
        ranks = [
            fork.Process(target=run_rank, args=(work, name, case, rank), daemon=True)
            for rank in range(case["processes"])
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(200)
            if process.exitcode != 0:
                sys.exit(f"{name} failed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
