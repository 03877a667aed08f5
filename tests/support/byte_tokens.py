"""A tokenizer whose ids are the text's bytes, so that a test can read back what was tokenized."""

from distquant import data


def byte_tokenizer(text, **_):
    return {"input_ids": list(text.encode())}


def evaluation_windows(*args):
    """Return the tokens of a test text's windows, with all of any chat."""
    return [window.tokens for window in data.evaluation_windows(*args)]


def decoded(rows):
    """Return the text of each row of ids that `byte_tokenizer` made."""
    return [bytes(row).decode() for row in rows]
