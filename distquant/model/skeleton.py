"""From config.json to transformers' own model, with no weights."""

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
from distquant.model.families import FAMILIES, Corrections
from distquant.model.formats.checkpoint import check_named_weights
from distquant.model.formats.hub import folder_error
from distquant.model.formats.quantized import Labels
from distquant.model.kernels import ATTENTION
from distquant.model.task import generator_class, model_type_of
from distquant.model.vision import language_config

_LIMITS = {
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers"): (1, 1000),
    ("num_experts", "num_local_experts", "n_routed_experts"): (0, 4096),
    ("hidden_size", "n_embd"): (1, 1 << 17),
    ("head_dim",): (0, 1 << 17),
    ("n_positions",): (1, 1 << 17),  # GPT-J keeps a table of this length in every block
}
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")
_SPEAKING = ("qwen2_5_omni", "qwen3_omni_moe")
_LARGEST_BUFFER = 1 << 25
_RECORDING = ("output_hidden_states", "output_attentions", "output_router_logits")


def read_config(folder: Path, name: str) -> tuple[dict[str, Any], Labels]:
    """config.json without any labels of quantization, and those labels."""
    if not (folder / "config.json").is_file():
        raise folder_error(folder, name, "config.json")
    config = read_json(folder / "config.json")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    keys = ("quantization_config", "compression_config")
    found = [part.pop(key, None) for part in (config, text) for key in keys]
    if (folder / "hf_quant_config.json").exists():
        found.append(read_json(folder / "hf_quant_config.json").get("quantization"))
    check_named_weights(config, folder, name)
    config["model_type"] = model_type = model_type_of(config)
    if not (isinstance(model_type, str) and model_type in CONFIG_MAPPING):
        raise UserError(
            f"{name} is of the family `{model_type}`, which is unknown to transformers "
            f"{transformers.__version__}, and distquant runs only transformers' code. A later "
            "release of it may have this family."
        )
    if model_type in _SPEAKING:
        raise UserError(
            f"{name} is a `{model_type}`, which holds a second model that generates audio, and "
            "distquant takes one language model. Load its `thinker` in transformers, "
            "`save_pretrained` that, and pass its folder."
        )
    if generator_class(config) is None or config.get("is_encoder_decoder"):
        raise UserError(f"{name} is a `{model_type}`, which is no causal language model. Use one.")
    language = language_config(config)
    if (
        language.get("use_bidirectional_attention") in (True, "all")
        or language.get("is_causal") is False
    ):
        raise UserError(f"{name} attends both ways, as an encoder does. Use a causal model.")
    labels: Any = next(filter(None, found), {})
    if not isinstance(labels, dict):
        raise UserError(f"The `quantization_config` of {name} must be a JSON object. Correct it.")
    return config, labels


def settings_text(config_json: dict[str, Any]) -> str:
    """The config, without the keys that say nothing of the model."""
    kept = {key: value for key, value in config_json.items() if key not in _INCIDENTAL_KEYS}
    return json.dumps(kept, sort_keys=True)


def settings_digest(config_json: dict[str, Any]) -> str:
    return hashlib.sha256(settings_text(config_json).encode()).hexdigest()


def check_sizes(config: dict[str, Any]) -> None:
    """transformers builds lists and tables of these sizes before any weight can contradict them."""
    for keys, (least, most) in _LIMITS.items():
        for key in config.keys() & keys:
            if isinstance(size := config[key], int | float) and not least <= size <= most:
                raise UserError(
                    f"The model's config has `{key}` {size}, and distquant takes from {least} to "
                    f"{most:,}. Correct it."
                )
    if isinstance(config.get("text_config"), dict):
        check_sizes(config["text_config"])


def parse_config(config_json: dict[str, Any]) -> Any:
    """Return the config as transformers understands it, defaults included."""
    fields = {k: v for k, v in language_config(config_json).items() if k != "auto_map"}
    check_sizes(fields)
    with _blaming_the_config():
        # A copy, since it changes nested settings. JSON has its own spelling of infinity.
        config = AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(fields))
        for part in (config, config.get_text_config()):
            part.update({key: False for key in _RECORDING if getattr(part, key, False)})
    return config


def build_skeleton(config_json: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """The model with its parameters on the meta device. Never runs a repository's own code."""
    config = parse_config(config_json)
    fields = language_config(config_json)
    # BLOOM has only eager attention, and torch's kernels can't cap scores as Gemma 2 does.
    attention: str | None = "eager" if fields["model_type"] in ("bloom", "gemma2") else ATTENTION
    entry = FAMILIES.get(fields["model_type"], Corrections())
    if isinstance(entry, Corrections) or getattr(entry, "added", False):
        attention = None  # transformers' own choice
    with _blaming_the_config():
        kind = getattr(transformers, generator_class(fields) or "")
        with init_empty_weights(), _LargeOnMeta(), no_init_weights():  # drawing is slow
            skeleton = kind._from_config(config, dtype=dtype, attn_implementation=attention)
    return skeleton.eval()


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family validates its config with errors of its own
        check_memory(error)
        detail = " ".join(str(error).split()) or first_line(error)
        detail = f"it knows no {detail}" if isinstance(error, KeyError) else detail
        raise UserError(f"transformers rejects config.json: {detail}. Correct it.") from None


def check_memory(error: Exception) -> None:
    """Raise an error that says so, if the cause of this one is no fault of the model's."""
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        raise OutOfMemory(
            "This process ran out of memory while it looked at the model's layout. Raise its "
            "limit (see `ulimit -a`), or use another machine."
        ) from None


class OutOfMemory(UserError):
    """The machine stopped the work, and the model didn't."""


class _LargeOnMeta(TorchFunctionMode):
    """accelerate moves a parameter to the meta device only once it exists, so that buffers stay
    real. One stack of experts can be larger than the machine's memory. Smaller matrices fragment
    the heap as they come and go, until it is as large as all of them together."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn):
            unreal = function(*args, **kwargs | {"device": "meta"})
            # A buffer is made for its values, so a matrix that has none is a parameter.
            is_weight = function is torch.empty and unreal.dim() > 1
            if is_weight or unreal.numel() > _LARGEST_BUFFER:
                return unreal
        return function(*args, **kwargs)


def kept_in_float32(skeleton: Any) -> set[str]:
    """The tensors that transformers would load in float32, in a model of the skeleton's 16 bits."""
    dtype = skeleton.config.dtype
    globs = [glob.replace("*", ".*") for glob in skeleton._get_dtype_plan(dtype)]
    return {
        name
        for name, tensor in skeleton.state_dict().items()
        if dtype != torch.float32 and tensor.is_floating_point()
        if tensor.dtype == torch.float32 or any(re.search(glob, name) for glob in globs)
    }
