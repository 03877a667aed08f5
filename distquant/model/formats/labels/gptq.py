"""The labels of GPTQ's and AWQ's own layouts, and AutoRound's labels for the same layouts.

AutoGPTQ, GPTQModel, optimum, AutoAWQ and AutoRound write these. All of them leave inputs in float.
"""

import re
from dataclasses import replace

from distquant.model.formats.labels.records import WHOLE, Labels, Scheme
from distquant.model.formats.labels.section import Section

# Each packing that distquant decodes has codes of these widths.
PACKED_BITS = {"gptq": (4, 8, 2, 3), "gptq_v2": (4, 8, 2, 3), "awq": (4,)}
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_DEFAULT_SCHEME = Scheme("int4", (1, 128))
# With one of these labels a loader adds something to the layers, so the codes are another model.
_ADDITIONS = ("rotation", "rotation_config", "spinquant_config", "adapter")

# These labels say only how the codes were found, or which kernel should run them.
_GPTQ_SETTINGS = """
    act_group_aware backend batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset disable_exllama do_fuse exllama_config fallback foem
    fuse_max_seq_len gptaq hessian max_input_length meta method model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block modules_to_fuse mse
    pad_token_id quant_method static_groups tokenizer true_sequential use_cuda_fp16 use_exllama
"""
_AUTO_ROUND_SETTINGS = """
    amp autoround_version enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr nsamples provider
    quant_block_list scale_dtype seqlen to_quant_block_names train_bs
"""


def parse_gptq(section: Section) -> Labels:
    """Parse the labels of `quant_method: gptq`."""
    packing = _take_packing(section, "gptq")
    if packing == "awq":  # It is distquant's name for another method's packing.
        packing = "gptq:awq"
    default = _read_scheme(section, _DEFAULT_SCHEME)

    schemes: dict[str, Scheme | None] = {}
    for rule, overrides in section.take_sections("dynamic").items():
        if rule.startswith("-:"):
            schemes.setdefault(rule.removeprefix("-:"), None)
        else:
            schemes.setdefault(rule.removeprefix("+:"), _read_overrides(overrides, default))

    listed = _take_nested_names(section, "modules_in_block_to_quantize")
    labels = Labels(
        schemes=schemes,
        default_scheme=default,
        only=listed,
        names_float_layers=bool(listed),
        quantizes_head=section.take("lm_head", bool, default=False),
    )
    return _with_packing(labels, section, "GPTQ", packing)


def parse_awq(section: Section) -> Labels:
    """Parse the labels of `quant_method: awq`."""
    packing = _take_packing(section, "gemm")
    if section.take("backend") == "llm-awq":  # This backend has a packing of its own.
        packing = "llm-awq"
    section.skip("zero_point")  # Loaders subtract the stored zero points, whatever this says.
    section.skip("desc_act")  # GPTQModel writes it, though this layout can't reorder columns.
    scheme = replace(_read_scheme(section, _DEFAULT_SCHEME), zero_points=True, reorders=False)

    not_converted = section.take_names("modules_to_not_convert")
    labels = Labels(
        default_scheme=scheme,
        ignore=not_converted,
        names_float_layers=bool(not_converted),
        quantizes_head=section.take("lm_head", bool, default=False),
    )
    return _with_packing(labels, section, "AWQ", "awq" if packing == "gemm" else f"awq:{packing}")


def parse_auto_round(section: Section) -> Labels:
    """Parse the labels of `quant_method: auto-round`, for integer weights."""
    backend = section.take("backend", str, default="")  # Early releases named the packing here.
    implied = backend if backend.startswith("auto_round") else "auto_round:auto_gptq"
    stated = section.take("packing_format", str, default=implied)
    default = _read_scheme(section, _DEFAULT_SCHEME)

    # A module's own name wins over a pattern, which may match anywhere in a name.
    by_name = {}
    by_pattern = {}
    for key, overrides in section.take_sections("extra_config").items():
        scheme = _read_overrides(overrides, default)
        if re.fullmatch(r"[\w.]+", key):
            by_name[rf"(.*\.)?{re.escape(key)}$"] = scheme
        else:
            by_pattern[f".*(?:{key})"] = scheme

    schemes = by_name | by_pattern
    labels = Labels(
        schemes=schemes,
        default_scheme=default,
        names_float_layers=False,
        quantizes_head=bool(schemes),  # A quantized head has an entry in `extra_config`.
    )
    return _with_packing(labels, section, "AutoRound", _AUTO_ROUND_PACKINGS.get(stated, stated))


def _take_packing(section: Section, default: str) -> str:
    """Return the name of the packing, which tools and their releases keep under several keys."""
    stated = [section.take(key, str) for key in ("checkpoint_format", "version", "format")]
    if section.take("is_marlin_format"):
        return "marlin"
    return next((name.lower() for name in stated if name), default)


def _take_nested_names(section: Section, key: str) -> tuple[str, ...]:
    """Tick off a label that lists modules, or lists of them, and return all those modules."""
    names = []
    for entry in section.take(key, list, default=[]):
        names += entry if isinstance(entry, list) else [entry]
    return Section({key: names}, section.unsupported).take_names(key)


def _read_scheme(section: Section, default: Scheme) -> Scheme:
    """Return the scheme that a section states, with `default`'s fields for what it leaves out."""
    section.skip(*_GPTQ_SETTINGS.split(), *_AUTO_ROUND_SETTINGS.split())
    if section.take("act_bits", int, default=16) < 16:
        section.refuse("inputs that AutoRound quantizes")
    section.skip("act_data_type", "act_dynamic", "act_group_size", "act_sym")

    scheme = replace(
        default,
        zero_points=not section.take("sym", bool, default=not default.zero_points),
        reorders=section.take("desc_act", bool, default=default.reorders),
    )
    # AutoAWQ's first releases had the inner names.
    bits = section.take("bits", int, default=section.take("w_bit", int))
    group_size = section.take("group_size", int, default=section.take("q_group_size", int))
    if bits is not None:
        scheme = replace(scheme, number=f"int{bits}")
    data_type = section.take("data_type", str, default="int")
    if data_type != "int":
        scheme = replace(scheme, number=data_type)
    if group_size is not None:
        scheme = replace(scheme, tile=(1, group_size if group_size > 0 else WHOLE))
    return scheme


def _read_overrides(section: Section, default: Scheme) -> Scheme | None:
    """Return the scheme of the layers that one rule selects, or None if they stay in float."""
    if section.take("bits", int, default=0) >= 16:
        return None
    scheme = _read_scheme(section, default)
    section.refuse_unread()
    return scheme


def _with_packing(labels: Labels, section: Section, method: str, packing: str) -> Labels:
    """Add to the labels how their codes are stored, or else why those can't be decoded."""
    schemes = [scheme for scheme in (labels.default_scheme, *labels.schemes.values()) if scheme]
    numbers = list(dict.fromkeys(str(scheme.number) for scheme in schemes))
    obstacle = _find_obstacle(section, packing, numbers)
    if obstacle:
        section.refuse(obstacle)
        return Labels(undecodable=f"it has {obstacle}")

    widths = [int(number.removeprefix("int")) for number in numbers]
    names = " + ".join(f"INT{bits} W{bits}A16" for bits in widths)
    return replace(
        labels,
        description=f"{method} {names}",
        bits=min(widths),
        packing=packing,
        group_sizes=tuple(scheme.tile[1] for scheme in schemes if scheme.tile),
        selects_by="rule",
    )


def _find_obstacle(section: Section, packing: str, numbers: list[str]) -> str | None:
    """Return a noun phrase for what keeps distquant from decoding the codes, if anything does."""
    if packing not in PACKED_BITS:
        return f"codes that are packed as `{packing}`"
    word_type = section.take("pack_dtype", default="int32")
    if word_type != "int32":
        return f"codes that are packed in {word_type}"

    decodable = [f"int{bits}" for bits in PACKED_BITS[packing]]
    for number in numbers:
        if number not in decodable:
            return f"{number} codes that are packed as `{packing}`"
    for key in _ADDITIONS:
        if section.take(key):
            return f"the label `{key}`"
    return None
