"""Whether a repository's own code, which `auto_map` names, is the model that transformers has.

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
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k25", "kimi_linear"),
    *("minimax", "minimax_m2", "nemotron_h", "phi", "phi3", "phimoe", "falcon", "jamba", "dbrx"),
    *("ernie4_5", "ernie4_5_moe", "hunyuan_v1_dense", "hunyuan_v1_moe", "longcat_flash", "afmoe"),
    *("mimo_v2_flash", "minicpm3", "laguna", "solar_open", "youtu", "stablelm", "bitnet"),
}


def check_own_code(config: dict[str, Any], folder: Path, name: str) -> None:
    classes = [each.rpartition(".")[2] for each in _references(config, "AutoModel")]
    if classes:
        for each in (*classes, *(config.get("architectures") or ())):
            if not is_transformers_class(each, config["model_type"]):
                raise _refusal(config, name, f"the class {each}")
    is_makers = config["model_type"] in _PUBLISHED_WITH_CODE
    for reference in _references(config, "AutoModel", "AutoConfig"):
        module = reference.rpartition(".")[0]
        if "--" in module and not is_makers:  # it lies in another repository
            raise _refusal(config, name, f"the module {module}")
        files = _parsed(folder, module, name)
        acting = [file for file, tree in files.items() if _acts(tree.body)]
        if acting and (not is_makers or _builds_on_transformers(files.values(), config)):
            raise _refusal(config, name, f"what is in {acting[0]}")


def check_own_tensors(config: dict[str, Any], unused: Iterable[str], name: str) -> None:
    """A tensor that transformers' class has no use for shows that the repository's code differs."""
    if _references(config, "AutoModel") and is_generator(config):
        for tensor in unused:
            if not is_draft(tensor):
                raise _refusal(config, name, f"the tensor {tensor}")


def _refusal(config: dict[str, Any], name: str, sign: str) -> UserError:
    return UserError(
        f"{name} has its own model code, with {sign}, which transformers' `{config['model_type']}` "
        "lacks, and distquant runs only transformers' code. If the two do compute the same, "
        "remove `auto_map` from config.json."
    )


def _references(config: dict[str, Any], *kinds: str) -> list[str]:
    """Each is `module.Class`, or `owner/repository--module.Class`."""
    auto_map = config.get("auto_map") or {}
    return [str(reference) for kind, reference in auto_map.items() if kind.startswith(kinds)]


def _parsed(folder: Path, module: str, name: str) -> dict[str, ast.Module]:
    """Parse a module, and those that it imports from the folder. One that is absent, as a trainer
    often leaves it, can't run: transformers' class is then the only meaning that the folder has."""
    files: dict[str, ast.Module] = {}
    waiting = [module]
    while waiting:
        file = f"{Path(waiting.pop()).name}.py"
        if file in files or not (folder / file).is_file():
            continue
        try:
            files[file] = ast.parse((folder / file).read_bytes())
        except (SyntaxError, ValueError) as error:
            raise UserError(
                f"{name} has its own model code, and {file} is no Python ({error}). Restore it, or "
                "remove `auto_map` from config.json."
            ) from None
        for node in ast.walk(files[file]):
            if isinstance(node, ast.ImportFrom) and node.level:
                waiting += [node.module] if node.module else [alias.name for alias in node.names]
    return files


def _acts(statements: list[ast.stmt]) -> bool:
    """Whether they do more than import classes and give them new names."""
    for statement in statements:
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if isinstance(statement, ast.ClassDef):
            if statement.decorator_list or _acts(statement.body):
                return True
        elif not (is_text or isinstance(statement, ast.Import | ast.ImportFrom | ast.Pass)):
            return True
    return False


def _builds_on_transformers(trees: Iterable[ast.Module], config: dict[str, Any]) -> bool:
    """The makers' code came before transformers' port of it. Code that uses the port's own layers
    came after, to change them."""
    port = sys.modules[getattr(transformers, generator_class(config) or "").__module__]
    layers = {
        name
        for name, value in vars(port).items()
        if isinstance(value, type) and value.__module__ == port.__name__
    }
    layers.add(port.__name__.rpartition(".")[2])
    return any(name in layers for tree in trees for name in _taken_from_transformers(tree))


def _taken_from_transformers(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("transformers"):
            yield from (node.module or "").split(".")
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (word for alias in node.names for word in alias.name.split("."))
        elif isinstance(node, ast.Attribute):  # such as `transformers.LlamaForCausalLM`
            yield node.attr
