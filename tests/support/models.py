"""Tiny random models of every family, saved as users' models are, and text for them."""

import functools
import json
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from distquant.model.task import generator_class
from tools.tiny_models import NAMED, VOCAB, named_model

_SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 8}
_LLAMA = _SIZES | {"num_key_value_heads": 2, "intermediate_size": 160}
_FALCON = _SIZES | {"model_type": "falcon"}
_GEMMA = _LLAMA | {"head_dim": 16, "pad_token_id": None}
_WINDOWS = _GEMMA | {"sliding_window": 16, "query_pre_attn_scalar": 24}
_GEMMA3 = _WINDOWS | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_OPT = _SIZES | {"model_type": "opt", "ffn_dim": 160}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}

CONFIGS = {
    "llama": _LLAMA | {"model_type": "llama"},
    "llama-biased-tied": _LLAMA
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 16},
    "qwen2": _LLAMA
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 16,
        "max_window_layers": 1,
    },
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 16},
    "gpt2": _SIZES | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gptj": _SIZES | {"model_type": "gptj", "rotary_dim": 4},
    "falcon-rw": _FALCON
    | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "falcon-7b": _FALCON,
    "falcon-40b": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-11b": _FALCON
    | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "gemma": _GEMMA | {"model_type": "gemma"},
    "gemma2": _WINDOWS
    | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3 | {"model_type": "gemma3_text"},
    "gemma3": _GEMMA3 | {"model_type": "gemma3"},
    "phi3": _LLAMA | {"model_type": "phi3", "pad_token_id": None},
    "opt": _OPT,
    "opt-350m": _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32},
    "bloom": _SIZES | {"model_type": "bloom"},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3_moe": _LLAMA
    | {"model_type": "qwen3_moe", "head_dim": 16, "moe_intermediate_size": 96}
    | {"num_experts": 4, "num_experts_per_tok": 2},
}
CONFIGS["qwen3_moe-mixed"] = CONFIGS["qwen3_moe"] | {"mlp_only_layers": [1]}
# Widths that block FP8 can divide.
TILED = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
TILED |= {"intermediate_size": 256}

_PARAGRAPHS = [" ".join(p.split()) for name in sorted(topics) for p in topics[name].split("\n\n")]
TEXTS = [paragraph for paragraph in _PARAGRAPHS if len(paragraph) > 20][:200]


@functools.cache
def tokenizer():
    """Byte-level BPE with no pad token."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        initial_alphabet=alphabet,
        special_tokens=["<|endoftext|>"],
        show_progress=False,
    )
    bpe.train_from_iterator(TEXTS, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>")


def random_model(name, **overrides):
    """Norms and biases are random too, with a few outlier channels: ones and zeros hide faults."""
    if name in NAMED:
        return named_model(name, **overrides)
    common = {
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    fields = common | CONFIGS[name] | overrides
    if name == "gemma3":  # vision and language
        text = fields | {"model_type": "gemma3_text"}
        fields = {"model_type": name, "text_config": text, "vision_config": _VISION}
        fields |= {"mm_tokens_per_image": 4, "image_token_index": VOCAB - 1}
    if name == "bloom":
        del fields["max_position_embeddings"]
    config = AutoConfig.for_model(**fields)
    width = config.get_text_config().hidden_size
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.dim() == 1:
            # Outliers in both a query and a key norm would make attention chaotic.
            parameter.uniform_(0.5, 1.5)[3::29] *= 6 if len(parameter) == width else 1
            parameter -= float(name.startswith("gemma"))  # its norms add 1
        else:
            parameter.normal_(0, 0.5 * width**-0.5)
    return model


def save_model(name, folder, dtype=torch.float32, **overrides):
    random_model(name, **overrides).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if name == "kimi_k25":  # as its makers spell its class and its tower
        edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])
        edit_tensors(folder, lambda saved: {n.removeprefix("model."): t for n, t in saved.items()})
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors) or tensors, folder / "model.safetensors")


def load(folder, dtype=torch.float32, ignored=None):
    """By transformers, failing on any missing, unexpected or mismatched tensor.

    It may pass over those whose names hold all the words in `ignored`.
    """
    config = PreTrainedConfig.get_config_dict(folder)[0]
    kind = getattr(transformers, generator_class(config))
    options = {}
    if config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        # Where Triton is installed, transformers would fetch a kernel from the hub.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, info = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    if ignored:
        unexpected = info["unexpected_keys"]
        info["unexpected_keys"] = [k for k in unexpected if not all(w in k for w in ignored)]
    assert not any(info.values()), info
    return model.requires_grad_(False)


def some_tokens(length=48):
    return torch.tensor([tokenizer()(" ".join(TEXTS[100:]))["input_ids"][:length]])
