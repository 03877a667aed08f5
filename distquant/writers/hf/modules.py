"""How labels name a model's modules, in every spelling that a loader looks up."""

from distquant.model.vision import MODULE_PREFIX, STORED_PREFIX
from distquant.store.result import Result


def spellings(result: Result, names: list[str]) -> list[str]:
    """transformers goes by its own modules' names, and servers by those on disk."""
    source = result.source
    names = names + [source.names.of(f"{name}.weight").removesuffix(".weight") for name in names]
    if not source.generates:  # an embedding model's names lack the `model.` before them
        names += [name.partition(".")[2] for name in names if "." in name]
    return names


def prefixed(result: Result, names: list[str]) -> list[str]:
    """Beside a vision tower, transformers and vLLM go by module, and SGLang by the name on disk."""
    if not result.source.has_vision:
        return names
    by_module = [name.replace("model.", MODULE_PREFIX, 1) for name in names]
    return by_module + [STORED_PREFIX + name for name in names]


def float_modules(result: Result) -> list[str]:
    """By the language model's names on disk. A server looks up a fused module by its parts."""
    arch, source = result.arch, result.source
    matrices = (n for n in arch.outside if len(source.checkpoint[n].shape) == 2)
    names = [arch.family.outer["head"]]
    names += [name.removesuffix(".weight") for name in matrices if name not in arch.tables]
    for block, layout in enumerate(arch.layouts):
        spared = [each for each in layout.stored_modules() if result.plan.spares(block, each[2][0])]
        modules = [*(module for module, *_ in spared), *layout.ignore]
        if layout.form and any(linears[0].experts for *_, linears in spared):
            # TensorRT-LLM asks by their holder. SGLang asks by these names, in any family.
            holder = layout.form.module
            modules += [holder, *(f"{holder}.0.{role}_proj" for role in ("gate", "up", "down"))]
        names += [arch.stored_name(block, module) for module in modules]
    names = spellings(result, names)
    others = (source.extras if source.has_vision else source.extras | source.carried).items()
    # A tensor that a block has dropped must not speak for the layers that it would be fused with.
    blocks = (source.stored_name(f"{arch.family.blocks}.{index}") for index in range(arch.blocks))
    parts = tuple(f".{part}." for part in (*float_parts(result), *blocks))
    apart = (n for n, s in others if len(s.shape) == 2 and not any(p in f".{n}" for p in parts))
    return list(dict.fromkeys([*names, *(name.removesuffix(".weight") for name in apart)]))


def excluded_modules(result: Result) -> list[str]:
    """For ModelOpt's labels, which take wildcards."""
    return float_modules(result) + [f"*{part}*" for part in float_parts(result)]


def float_parts(result: Result) -> list[str]:
    """Whole parts that stay in float, such as `visual` or `layers.61`. Each loader puts names of
    its own before those, and inside them."""
    source, blocks = result.source, result.arch.family.blocks
    others = (*source.carried, *source.extras, *(f"{tower}.*" for tower in result.arch.towers))
    if not others:
        return []
    # No word in any spelling of the language model's names can stand for another part.
    spelt = (*source.checkpoint, *map(source.stored_name, source.checkpoint), MODULE_PREFIX)
    language = {word for name in spelt for word in name.split(".")}
    listed = source.stored_name(f"{blocks}.0").removesuffix("0")  # such as `model.layers.`
    parts = set()
    for name in others:
        first = next((word for word in name.split(".")[:-1] if word not in language), None)
        if name.startswith(listed):
            index = int(name.removeprefix(listed).partition(".")[0])
            parts |= {f"{listed.split('.')[-2]}.{index}"} if index >= result.arch.blocks else set()
        elif first and not first.isdecimal() and (name.count(".") > 1 or name not in source.extras):
            parts.add(first)
    return sorted(parts)
