"""Tiny random models of every family, saved as users' models are, and text for them."""

import functools
import json
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from distquant.model.task import generator_class
from tools.tiny_models import NAMED, VOCAB, named_model

_SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 8}
_LLAMA = {**_SIZES, "num_key_value_heads": 2, "intermediate_size": 160}
_FALCON = {**_SIZES, "model_type": "falcon"}
_FALCON_40B = {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}
_GEMMA = {**_LLAMA, "head_dim": 16, "pad_token_id": None}
_GEMMA_WITH_WINDOWS = {**_GEMMA, "sliding_window": 16, "query_pre_attn_scalar": 24}
_GEMMA3 = {
    **_GEMMA_WITH_WINDOWS,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_OPT = {**_SIZES, "model_type": "opt", "ffn_dim": 160}
_QWEN3_MOE = {
    **_LLAMA,
    "model_type": "qwen3_moe",
    "head_dim": 16,
    "moe_intermediate_size": 96,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}

# These are the families that have a table, with each variant whose blocks differ.
CONFIGS = {
    "llama": {**_LLAMA, "model_type": "llama"},
    "llama-biased-tied": {
        **_LLAMA,
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "mistral": {**_LLAMA, "model_type": "mistral", "sliding_window": 16},
    "qwen2": {
        **_LLAMA,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 16,
        "max_window_layers": 1,
    },
    "qwen3": {**_LLAMA, "model_type": "qwen3", "head_dim": 16},
    "gpt2": {**_SIZES, "model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gptj": {**_SIZES, "model_type": "gptj", "rotary_dim": 4},
    "falcon-rw": {
        **_FALCON,
        "alibi": True,
        "bias": True,
        "multi_query": False,
        "parallel_attn": False,
    },
    "falcon-7b": _FALCON,
    "falcon-40b": _FALCON_40B,
    "falcon-11b": {**_FALCON_40B, "num_ln_in_parallel_attn": 1},
    "gemma": {**_GEMMA, "model_type": "gemma"},
    "gemma2": {
        **_GEMMA_WITH_WINDOWS,
        "model_type": "gemma2",
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {**_GEMMA3, "model_type": "gemma3_text"},
    "gemma3": {**_GEMMA3, "model_type": "gemma3"},
    "phi3": {**_LLAMA, "model_type": "phi3", "pad_token_id": None},
    "opt": _OPT,
    "opt-350m": {**_OPT, "do_layer_norm_before": False, "word_embed_proj_dim": 32},
    "bloom": {**_SIZES, "model_type": "bloom"},
    "mixtral": {**_LLAMA, "model_type": "mixtral", "num_local_experts": 4},
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_moe-mixed": {**_QWEN3_MOE, "mlp_only_layers": [1]},
}
# The tiles of block FP8 divide these widths.
TILED = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
}


def _paragraphs_of_pythons_docs():
    paragraphs = []
    for topic in sorted(topics):
        paragraphs += [" ".join(text.split()) for text in topics[topic].split("\n\n")]
    return [paragraph for paragraph in paragraphs if len(paragraph) > 20]


TEXTS = _paragraphs_of_pythons_docs()[:200]


@functools.cache
def tokenizer():
    """Return a small byte-level BPE tokenizer, which has no pad token."""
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
    """Return a seeded random model of a family in `CONFIGS` or `NAMED`.

    Norms and biases are random too, with a few outlier channels, since ones and zeros hide faults.
    """
    if name in NAMED:
        return named_model(name, **overrides)
    config = AutoConfig.for_model(**_config_fields(name, overrides))
    width = config.get_text_config().hidden_size
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)

    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5)
            # Outliers in both a query norm and a key norm would make attention chaotic.
            if len(parameter) == width:
                parameter[3::29] *= 6
            if name.startswith("gemma"):  # Its norms add 1 to their weight.
                parameter -= 1
        else:
            parameter.normal_(0, 0.5 * width**-0.5)
    return model


def _config_fields(name, overrides):
    fields = {
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **CONFIGS[name],
        **overrides,
    }
    if name == "bloom":  # It has ALiBi, and so no limit.
        del fields["max_position_embeddings"]
    if name == "gemma3":  # It has a vision tower beside the language model.
        return {
            "model_type": "gemma3",
            "text_config": fields | {"model_type": "gemma3_text"},
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": VOCAB - 1,
        }
    return fields


def save_model(name, folder, dtype=torch.float32, **overrides):
    """Save a random model and the tokenizer in `folder`, and return the folder."""
    random_model(name, **overrides).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if name == "kimi_k25":  # Spell its class and its tower as its makers do.
        edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])
        edit_tensors(folder, lambda saved: {n.removeprefix("model."): t for n, t in saved.items()})
    if name == "aria":  # vLLM builds its processor even to serve text alone.
        image_processor = {"image_processor_type": "AriaImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
        image_token = {"image_token": "<|img|>"}
        with_image_token = AutoTokenizer.from_pretrained(folder, extra_special_tokens=image_token)
        with_image_token.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    """Set some keys in a saved model's config.json."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    """Rewrite a saved model's tensors by `change`, which edits their dict or returns a new one."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors) or tensors, path)


def load(folder, dtype=torch.float32, ignored=None):
    """Load a folder in transformers, and fail on any missing, unexpected or mismatched tensor.

    An unexpected tensor is allowed if its name holds all the words in `ignored`.
    """
    config = PreTrainedConfig.get_config_dict(folder)[0]
    model_class = getattr(transformers, generator_class(config))
    options = {}
    if config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        # Where Triton is installed, transformers would fetch a kernel from the hub.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, info = model_class.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    if ignored:
        info["unexpected_keys"] = [
            key for key in info["unexpected_keys"] if not all(word in key for word in ignored)
        ]
    assert not any(info.values()), info
    return model.requires_grad_(False)


def load_in_float32(folder):
    """Load an export, and widen the FP4 weights that compressed-tensors decodes to bfloat16."""

    def widen(layer, _):
        layer.weight.data = layer.weight.data.float()

    model = load(folder)
    # Experts are decoded as they load, and dense layers on their first use.
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(widen)
    return model


def some_tokens(length=48):
    """Return [1, length] tokens, from later texts than the tests calibrate on."""
    return torch.tensor([tokenizer()(" ".join(TEXTS[100:]))["input_ids"][:length]])
