"""Loading a model's tokenizer, and checking that it belongs to the model."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from distquant.base.files import read_json
from distquant.errors import UserError, first_line

# An embedding has more rows than there are tokens, to suit kernels and shards. Up to this many are
# taken for such padding, or up to a tenth of the rows if that is more.
_USUAL_PADDING = 1024


def load_tokenizer(folder: Path, config: Any, model_name: str, trust_remote_code: bool) -> Any:
    """Load the tokenizer in a folder through transformers. Refuse a missing or broken one."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # Each tokenizer class fails in its own way.
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The tokenizer of {model_name} is code in its repository. If you trust that code, "
                "pass --trust-remote-code."
            ) from None
        raise UserError(
            f"Can't load the tokenizer of {model_name} ({first_line(error)}). Put its "
            "tokenizer.json beside the weights."
        ) from None

    # With no files, transformers may build a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(
            f"{model_name} has no tokenizer. Put its tokenizer.json beside the weights."
        )
    return tokenizer


def count_tokens(tokenizer_json: Path) -> int:
    """Return how many tokens a tokenizer.json lists, without building the tokenizer."""
    content = read_json(tokenizer_json)
    model = content.get("model") or {}
    return len(model.get("vocab") or ()) + len(content.get("added_tokens") or ())


def check_vocabulary(tokens: int, embedding_rows: int, model_name: str) -> None:
    """Refuse a tokenizer with so few tokens for the embedding that it must be another model's."""
    if embedding_rows - tokens > max(_USUAL_PADDING, embedding_rows // 10):
        raise UserError(
            f"The tokenizer of {model_name} has {tokens:,} tokens, and its embedding "
            f"{embedding_rows:,}. Put the tokenizer that belongs to these weights beside them."
        )
