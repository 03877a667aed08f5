"""Reading config.json, and building a skeleton from it: transformers' model, with no weights."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.initialization import no_init_weights

from distquant.base.files import read_json
from distquant.errors import UserError, first_line
from distquant.model.families import has_built_in_table
from distquant.model.formats.checkpoint import check_named_weights
from distquant.model.formats.hub import folder_error
from distquant.model.kernels import ATTENTION
from distquant.model.task import generator_class, resolve_model_type
from distquant.model.vision import language_config

# This maps the families' keys for one size to the least and the most that it may be.
_SIZE_LIMITS = {
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers"): (1, 1000),
    ("num_experts", "num_local_experts", "n_routed_experts"): (0, 4096),
    ("hidden_size", "n_embd"): (1, 1 << 17),
    ("head_dim",): (0, 1 << 17),
    ("n_positions",): (1, 1 << 17),  # GPT-J keeps a table of this length in every block.
}
_LABEL_KEYS = ("quantization_config", "compression_config")
# Early releases of AutoGPTQ and AutoAWQ kept their labels only in these files, and named no method.
_LABEL_FILES = ("quantize_config.json", "quant_config.json")
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")
_EXTRA_OUTPUT_KEYS = ("output_hidden_states", "output_attentions", "output_router_logits")
_TYPES_THAT_SPEAK = ("qwen2_5_omni", "qwen3_omni_moe")
# BLOOM has only eager attention, and torch's kernels can't cap scores as Gemma 2 does.
_TYPES_WITH_EAGER_ATTENTION = ("bloom", "gemma2")
_LARGEST_BUFFER = 1 << 25  # A tensor with more values than this is taken for a parameter.


class OutOfMemory(UserError):
    """The machine's memory stopped the work, through no fault of the model."""


def read_config(folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a model's config.json without its quantization labels, and those labels.

    The labels are empty for a float model. Anything but a causal language model is refused, with
    `name` for the model in the message.
    """
    if not (folder / "config.json").is_file():
        raise folder_error(folder, name, "config.json")
    config = read_json(folder / "config.json")
    labels = _take_labels(config, folder)
    check_named_weights(config, folder, name)
    config["model_type"] = resolve_model_type(config)
    _check_causal_language_model(config, name)
    if not isinstance(labels, dict):
        raise UserError(f"The `quantization_config` of {name} must be a JSON object. Correct it.")
    return config, labels


def _take_labels(config: dict[str, Any], folder: Path) -> Any:
    """Remove a config's quantization labels and return them, or else those in a tool's file."""
    parts = [config]
    if isinstance(config.get("text_config"), dict):
        parts.append(config["text_config"])
    candidates = []
    for part in parts:
        candidates += [part.pop(key, None) for key in _LABEL_KEYS]
    if (folder / "hf_quant_config.json").exists():
        candidates.append(read_json(folder / "hf_quant_config.json").get("quantization"))
    return next((labels for labels in candidates if labels), None) or _read_label_file(folder)


def _read_label_file(folder: Path) -> dict[str, Any]:
    """Return the labels in AutoGPTQ's or AutoAWQ's own file, or none if the folder has neither."""
    for name in _LABEL_FILES:
        labels = read_json(folder / name) if (folder / name).is_file() else {}
        if "bits" in labels or "w_bit" in labels:
            method = "awq" if "zero_point" in labels else "gptq"
            return {"quant_method": method} | labels
    return {}


def _check_causal_language_model(config: dict[str, Any], name: str) -> None:
    """Refuse a config unless transformers can build one causal language model from it."""
    model_type = config["model_type"]
    if not (isinstance(model_type, str) and model_type in CONFIG_MAPPING):
        raise UserError(
            f"{name} is of the family `{model_type}`, which is unknown to transformers "
            f"{transformers.__version__}, and distquant runs only transformers' code. A later "
            "release of it may have this family."
        )
    if model_type in _TYPES_THAT_SPEAK:
        raise UserError(
            f"{name} is a `{model_type}`, which holds a second model that generates audio, and "
            "distquant takes one language model. Load its `thinker` in transformers, "
            "`save_pretrained` that, and pass its folder."
        )
    if generator_class(config) is None or config.get("is_encoder_decoder"):
        raise UserError(f"{name} is a `{model_type}`, which is no causal language model. Use one.")

    language = language_config(config)
    is_bidirectional = language.get("use_bidirectional_attention") in (True, "all")
    if is_bidirectional or language.get("is_causal") is False:
        raise UserError(f"{name} attends both ways, as an encoder does. Use a causal model.")


def settings_text(config_json: dict[str, Any]) -> str:
    """Return a config as sorted JSON text, without the keys that say nothing about the model."""
    settings = {key: value for key, value in config_json.items() if key not in _INCIDENTAL_KEYS}
    return json.dumps(settings, sort_keys=True)


def settings_digest(config_json: dict[str, Any]) -> str:
    """Return the SHA-256 of a config's `settings_text`."""
    return hashlib.sha256(settings_text(config_json).encode()).hexdigest()


def check_sizes(config: dict[str, Any]) -> None:
    """Refuse a config with an absurd depth, width or number of experts.

    transformers would build lists and tables of these sizes before any weight can contradict them.
    """
    for keys, (least, most) in _SIZE_LIMITS.items():
        for key in keys:
            size = config.get(key)
            if isinstance(size, int | float) and not least <= size <= most:
                raise UserError(
                    f"The model's config has `{key}` {size}, and distquant takes from {least} to "
                    f"{most:,}. Correct it."
                )
    if isinstance(config.get("text_config"), dict):
        check_sizes(config["text_config"])


def parse_config(config_json: dict[str, Any]) -> Any:
    """Return the config as transformers understands it, defaults included."""
    fields = dict(language_config(config_json))
    fields.pop("auto_map", None)
    check_sizes(fields)
    with _blaming_the_config():
        # Decoding reads JSON's spelling of infinity. It also copies the nested settings, which
        # transformers goes on to change.
        config = AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(fields))
        for part in (config, config.get_text_config()):
            part.update({key: False for key in _EXTRA_OUTPUT_KEYS if getattr(part, key, False)})
    return config


def build_skeleton(config_json: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """Build transformers' model for a config, with its parameters on the meta device.

    A repository's own code is never run.
    """
    config = parse_config(config_json)
    fields = language_config(config_json)
    attention = _attention_implementation(fields["model_type"])
    with _blaming_the_config():
        model_class = getattr(transformers, generator_class(fields) or "")
        # Drawing the initial weights would be slow, even on the meta device.
        with init_empty_weights(), _LargeTensorsOnMeta(), no_init_weights():
            skeleton = model_class._from_config(config, dtype=dtype, attn_implementation=attention)
    return skeleton.eval()


def _attention_implementation(model_type: str) -> str | None:
    """Return the name of the attention for a family to run, or None to let transformers choose."""
    if not has_built_in_table(model_type):
        return None
    return "eager" if model_type in _TYPES_WITH_EAGER_ATTENTION else ATTENTION


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    """Turn any error from transformers, but for a lack of memory, into one about config.json."""
    try:
        yield
    except Exception as error:  # Each family validates its config with errors of its own.
        check_memory(error)
        detail = " ".join(str(error).split()) or first_line(error)
        if isinstance(error, KeyError):
            detail = f"it knows no {detail}"
        raise UserError(f"transformers rejects config.json: {detail}. Correct it.") from None


def check_memory(error: Exception) -> None:
    """Raise `OutOfMemory` if an error came from a failed allocation, and else do nothing."""
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        raise OutOfMemory(
            "This process ran out of memory while it looked at the model's layout. Raise its "
            "limit (see `ulimit -a`), or use another machine."
        ) from None


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Makes a model's weights on the meta device from the start, while its buffers stay real.

    accelerate moves a parameter there only once it exists. But one stack of experts can be larger
    than the machine's memory. Smaller matrices fragment the heap as they come and go, until it is
    as large as all of them together.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn):
            on_meta = function(*args, **(kwargs | {"device": "meta"}))
            # A buffer is made for its values, so a matrix that has none is a parameter.
            is_weight = function is torch.empty and on_meta.dim() > 1
            if is_weight or on_meta.numel() > _LARGEST_BUFFER:
                return on_meta
        return function(*args, **kwargs)


def kept_in_float32(skeleton: Any) -> set[str]:
    """Return the names of the tensors that transformers loads in float32 in a 16-bit model.

    The set is empty for a float32 skeleton.
    """
    dtype = skeleton.config.dtype
    if dtype == torch.float32:
        return set()
    patterns = [glob.replace("*", ".*") for glob in skeleton._get_dtype_plan(dtype)]

    names = set()
    for name, tensor in skeleton.state_dict().items():
        is_listed = any(re.search(pattern, name) for pattern in patterns)
        if tensor.dtype == torch.float32 or (is_listed and tensor.is_floating_point()):
            names.add(name)
    return names
