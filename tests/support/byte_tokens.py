"""A tokenizer whose ids are the text's bytes, so that a test can read back what was tokenized."""


def byte_tokenizer(text, **_):
    return {"input_ids": list(text.encode())}


def decoded(rows):
    """Return the text of each row of ids that `byte_tokenizer` made."""
    return [bytes(row).decode() for row in rows]
