"""Checking that a repository's own code, which `auto_map` names, is the model in transformers.

Blocks always run transformers' code, and exports leave a repository's code out. So code that
computes something else must be refused. It is parsed here, and never run.
"""

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers

from distquant.errors import UserError
from distquant.model.formats.checkpoint import is_draft
from distquant.model.task import generator_class, is_generator, is_transformers_class

# The makers of these families publish the code that transformers' classes were ported from, and
# servers pick their own port by the class's name. In any other family, code is someone's change.
_PUBLISHED_WITH_CODE = {
    "afmoe",
    "bitnet",
    "dbrx",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "ernie4_5",
    "ernie4_5_moe",
    "falcon",
    "hunyuan_v1_dense",
    "hunyuan_v1_moe",
    "jamba",
    "kimi_k25",
    "kimi_linear",
    "laguna",
    "longcat_flash",
    "mimo_v2_flash",
    "minicpm3",
    "minimax",
    "minimax_m2",
    "nemotron_h",
    "phi",
    "phi3",
    "phimoe",
    "solar_open",
    "stablelm",
    "youtu",
}


def check_own_code(config: dict[str, Any], folder: Path, name: str) -> None:
    """Refuse the model called `name` if its own code may compute other than transformers' does."""
    model_references = _auto_map_references(config, "AutoModel")
    if model_references:
        class_names = [reference.rpartition(".")[2] for reference in model_references]
        for class_name in (*class_names, *(config.get("architectures") or ())):
            if not is_transformers_class(class_name, config["model_type"]):
                raise _own_code_error(config, name, f"the class {class_name}")

    makers_publish_code = config["model_type"] in _PUBLISHED_WITH_CODE
    for reference in _auto_map_references(config, "AutoModel", "AutoConfig"):
        module = reference.rpartition(".")[0]
        is_in_another_repository = "--" in module
        if is_in_another_repository and not makers_publish_code:
            raise _own_code_error(config, name, f"the module {module}")

        trees = _parse_with_imports(folder, module, name)
        files_with_logic = [file for file, tree in trees.items() if _has_logic(tree.body)]
        if not files_with_logic:
            continue
        if not makers_publish_code or _builds_on_transformers(trees.values(), config):
            raise _own_code_error(config, name, f"what is in {files_with_logic[0]}")


def check_own_tensors(config: dict[str, Any], unused: Iterable[str], name: str) -> None:
    """Refuse a model that has its own code and also tensors that transformers' class leaves unused.

    Such a tensor shows that the two differ, unless it belongs to a draft layer for further tokens.
    """
    if _auto_map_references(config, "AutoModel") and is_generator(config):
        for tensor in unused:
            if not is_draft(tensor):
                raise _own_code_error(config, name, f"the tensor {tensor}")


def _own_code_error(config: dict[str, Any], name: str, evidence: str) -> UserError:
    return UserError(
        f"{name} has its own model code, with {evidence}, which transformers' "
        f"`{config['model_type']}` lacks, and distquant runs only transformers' code. If the two "
        "do compute the same, remove `auto_map` from config.json."
    )


def _auto_map_references(config: dict[str, Any], *prefixes: str) -> list[str]:
    """Return the entries of `auto_map` whose keys start with any of these prefixes.

    Each is `module.Class`, or `owner/repository--module.Class`.
    """
    auto_map = config.get("auto_map") or {}
    return [str(reference) for key, reference in auto_map.items() if key.startswith(prefixes)]


def _parse_with_imports(folder: Path, module: str, name: str) -> dict[str, ast.Module]:
    """Parse a module and those that it imports from the folder, and return the trees by file name.

    A file that is absent, as a trainer often leaves it, is skipped. It can't run, so transformers'
    class is then the only meaning that the folder has.
    """
    trees: dict[str, ast.Module] = {}
    waiting = [module]
    while waiting:
        file = f"{Path(waiting.pop()).name}.py"
        if file in trees or not (folder / file).is_file():
            continue
        try:
            trees[file] = ast.parse((folder / file).read_bytes())
        except (SyntaxError, ValueError) as error:
            raise UserError(
                f"{name} has its own model code, and {file} is no Python ({error}). Restore it, or "
                "remove `auto_map` from config.json."
            ) from None
        waiting.extend(_relative_imports(trees[file]))
    return trees


def _relative_imports(tree: ast.Module) -> Iterator[str]:
    """Yield each module that is imported as `from .module import x` or `from . import module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            if node.module:
                yield node.module
            else:
                yield from (alias.name for alias in node.names)


def _has_logic(statements: list[ast.stmt]) -> bool:
    """Return whether these statements do more than import classes and give them new names."""
    for statement in statements:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if isinstance(statement, ast.ClassDef):
            if statement.decorator_list or _has_logic(statement.body):
                return True
        elif not (is_docstring or isinstance(statement, ast.Import | ast.ImportFrom | ast.Pass)):
            return True
    return False


def _builds_on_transformers(trees: Iterable[ast.Module], config: dict[str, Any]) -> bool:
    """Return whether some code uses the module or the classes of transformers' port of the family.

    The makers' code came before that port. So code that uses the port came after, to change it.
    """
    port = sys.modules[getattr(transformers, generator_class(config) or "").__module__]
    port_names = {
        name
        for name, value in vars(port).items()
        if isinstance(value, type) and value.__module__ == port.__name__
    }
    port_names.add(port.__name__.rpartition(".")[2])
    return any(port_names.intersection(_names_from_transformers(tree)) for tree in trees)


def _names_from_transformers(tree: ast.Module) -> Iterator[str]:
    """Yield every name by which a file might reach a module or a class of transformers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            if node.module and node.module.startswith("transformers"):
                yield from node.module.split(".")
                yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                yield from alias.name.split(".")
        elif isinstance(node, ast.Attribute):  # One such is `transformers.LlamaForCausalLM`.
            yield node.attr
