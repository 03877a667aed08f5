"""Names a model's modules for an export's labels, in every spelling that a loader looks up."""

from distquant.model.vision import MODULE_PREFIX, STORED_PREFIX
from distquant.store.result import Result

# vLLM looks up some of a family's modules in the labels by other names than the files have. This
# gives the part of the name that differs, in the files and in vLLM.
_RENAMED_IN_VLLM = {"granitemoehybrid": (".mamba.", ".mixer.")}


def all_spellings(result: Result, names: list[str]) -> list[str]:
    """Return these module names, followed by their other spellings. Some may be repeated.

    transformers goes by its own modules' names, and servers go by the names on disk.
    """
    source = result.source
    on_disk = [source.names.of(f"{name}.weight").removesuffix(".weight") for name in names]
    in_vllm = [name_in_vllm(result, name) for name in on_disk]
    spellings = names + on_disk + in_vllm
    if source.generates:
        return spellings

    # An embedding model's names lack the leading `model.`.
    unprefixed = [name.partition(".")[2] for name in spellings if "." in name]
    return spellings + unprefixed


def name_in_vllm(result: Result, name_on_disk: str) -> str:
    """Return the name by which vLLM looks up a module's labels. It is usually the name on disk."""
    if result.arch.model_type not in _RENAMED_IN_VLLM:
        return name_on_disk
    in_files, in_vllm = _RENAMED_IN_VLLM[result.arch.model_type]
    return name_on_disk.replace(in_files, in_vllm)


def with_vision_prefixes(result: Result, names: list[str]) -> list[str]:
    """Return the language model's module names as they are spelled beside any vision tower.

    transformers and vLLM then go by the module's path, and SGLang by the name on disk.
    """
    if not result.source.has_vision:
        return names
    by_module = [name.replace("model.", MODULE_PREFIX, 1) for name in names]
    on_disk = [STORED_PREFIX + name for name in names]
    return by_module + on_disk


def float_modules(result: Result) -> list[str]:
    """Return the names of all linear modules that stay in float, with no vision prefix.

    A fused module needs no name of its own, since a server looks it up by its parts.
    """
    arch = result.arch
    head = arch.family.outer["head"]
    names = [] if result.plan.head.weight else [head]
    for name in arch.outside:
        is_matrix = len(result.source.checkpoint[name].shape) == 2
        if is_matrix and name not in arch.tables and name != f"{head}.weight":
            names.append(name.removesuffix(".weight"))

    for index in range(arch.blocks):
        names += [arch.stored_name(index, module) for module in _float_in_block(result, index)]
    return list(dict.fromkeys(all_spellings(result, names) + _stray_matrices(result)))


def _float_in_block(result: Result, index: int) -> list[str]:
    """Return the linear modules of one block that stay in float, named relative to the block."""
    layout = result.arch.block(index)
    modules = []
    has_float_experts = False
    for module, _, linears in layout.stored_modules():
        if result.plan.spares(index, linears[0]):
            modules.append(module)
            if linears[0].experts:
                has_float_experts = True
    modules += layout.ignore

    if layout.form and has_float_experts:
        # TensorRT-LLM asks for the module that holds the experts. SGLang asks for the first
        # expert's layers by these names, in any family.
        holder = layout.form.module
        modules.append(holder)
        modules += [f"{holder}.0.{role}_proj" for role in ("gate", "up", "down")]
    return modules


def _stray_matrices(result: Result) -> list[str]:
    """Return the modules of matrices that no block or float part holds, such as a classifier."""
    source = result.source
    arch = result.arch
    tensors = (
        source.unused_tensors if source.has_vision else source.unused_tensors | source.tower_tensors
    )
    # Leave out a tensor that a block has dropped. Listing it would also mark as float the layers
    # that a server fuses with it.
    blocks = [source.stored_name(f"{arch.family.blocks}.{index}") for index in range(arch.blocks)]
    covered_parts = float_parts(result) + blocks

    modules = []
    for name, stored in tensors.items():
        if len(stored.shape) != 2:
            continue
        if not any(f".{part}." in f".{name}" for part in covered_parts):
            modules.append(name.removesuffix(".weight"))
    return modules


def excluded_modules(result: Result) -> list[str]:
    """Return the float modules for ModelOpt's `exclude_modules` label, which takes wildcards."""
    return float_modules(result) + [f"*{part}*" for part in float_parts(result)]


def float_parts(result: Result) -> list[str]:
    """Return the whole parts of a checkpoint that stay in float, such as `visual` or `layers.61`.

    Labels match these by a pattern, since each loader has its own names above and inside them.
    """
    source = result.source
    arch = result.arch
    towers = [f"{tower}.*" for tower in arch.towers]
    other_names = [*source.tower_tensors, *source.unused_tensors, *towers]
    if not other_names:
        return []

    language_words = _language_model_words(result)
    # These are, for example, `model.layers.` and `layers`.
    block_prefix = source.stored_name(f"{arch.family.blocks}.0").removesuffix("0")
    block_list = block_prefix.split(".")[-2]

    parts = set()
    for name in other_names:
        if name.startswith(block_prefix):
            # A block past the last is one that only servers run, to draft tokens.
            index = int(name.removeprefix(block_prefix).partition(".")[0])
            if index >= arch.blocks:
                parts.add(f"{block_list}.{index}")
            continue

        # A lone module, such as a classifier's `score.weight`, is labelled by its name instead.
        if name in source.unused_tensors and name.count(".") <= 1:
            continue
        # The part is the first word of the module's path that the language model doesn't use.
        module_words = name.split(".")[:-1]
        part = next((word for word in module_words if word not in language_words), None)
        if part and not part.isdecimal():
            parts.add(part)
    return sorted(parts)


def _language_model_words(result: Result) -> set[str]:
    """Return every dot-separated word in any spelling of the language model's tensor names."""
    source = result.source
    words = set(MODULE_PREFIX.split("."))
    for name in source.checkpoint:
        words.update(name.split("."))
        words.update(source.stored_name(name).split("."))
    return words
