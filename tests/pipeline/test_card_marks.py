"""Our part of a card is rewritten, and the user's words stay."""

import hashlib

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from distquant.pipeline.card_marks import NO_CARD, Card, with_card, with_part

ROW = "| 0.0015 ± 0.0001 | 12.345 | 12.300 | 98.0% | private text | none |"
TABLE = f"| KL | Perplexity | Float perplexity | Top-1 agreement | Text | Gate |\n|---|---|\n{ROW}"
OLD = Card(
    {"library_name": "transformers", "tags": ["distquant", "fp8"]},
    {
        "summary": "# `llama` in fp8\n\n- **Recipe:** `old`",
        "scores": f"## Scores\n\n{TABLE}",
        "usage": "## Using it\n\n```\nold line for THIS_MODEL\n```",
    },
)
NEW = Card(
    {"tags": ["distquant", "w4"]},
    {"summary": "# new", "scores": "## Scores\n\nNone yet.", "usage": "## Using it\n\nnew"},
)
# This is a card as release 121e7bb wrote it, but for its last line.
UNMARKED = """---
library_name: transformers
tags:
- distquant
- fp8
---

# `llama` in fp8

Quantized by distquant 0.1.0 from a local model.

- **Recipe:** `old`
- **In float32:** `the embedding, the head, norms`

## Scores

Against the float model, on 2 windows of 16 tokens of private text, with the server's rounding \
simulated.

| KL | Perplexity | Float perplexity | Top-1 agreement |
|---|---|---|---|
| 0.0015 ± 0.0001 | 12.345 | 12.300 | 98.0% |

## Using it

`THIS_MODEL` is this folder, or its id on the hub.

```
vLLM: vllm serve THIS_MODEL
```

To score it on tasks:

```
lm_eval --model vllm --model_args pretrained=THIS_MODEL --tasks lambada_openai
```

## Making it again

```
distquant quantize MODEL --out RUN --old
```

"""
SIGNED = f"{UNMARKED}<!-- distquant {hashlib.sha256(UNMARKED.encode()).hexdigest()[:16]} -->\n"


@pytest.mark.parametrize("old", [OLD.text(), SIGNED])
def test_a_card_that_nobody_edited_is_all_replaced(old):
    assert with_card(old, NEW).strip() == NEW.text().strip()
    assert not with_card(old, NO_CARD).strip()


@given(st.lists(st.integers(0, 100), min_size=1, max_size=4), st.booleans())
def test_lines_added_anywhere_outlive_our_own(places, scored_between):
    front, body = OLD.text().split("\n---\n")
    lines = body.splitlines()
    for number, place in enumerate(places):
        lines.insert(place % (len(lines) + 1), f"Mine {number}.")
    card = "\n".join([front, "---", *lines, ""])
    if scored_between:
        card = with_part(card, "scores", "## Scores\n\nnewer scores")
    card = with_card(card, NEW)
    assert all(card.count(f"Mine {number}.") == 1 for number in range(len(places)))
    assert not [word for word in ("0.0015", "old", "newer") if word in card]
    assert with_card(card, NEW) == card


@pytest.mark.parametrize("old", [OLD.text(), SIGNED])
def test_the_users_metadata_wins_and_ours_follows_the_export(old):
    edited = old.replace("---\n", "---\nbase_model: acme/base # ours\n", 1)
    edited = edited.replace("- fp8\n", "- fp8\n- chat\n").replace("## Using", "Thanks.\n\n## Using")
    card = with_card(edited, NEW)
    expected = {"base_model": "acme/base", "tags": ["distquant", "fp8", "chat"]}
    assert ModelCard(card).data.to_dict() == expected and "# ours" in card and "Thanks." in card
    assert "0.0015" not in card and "old" not in card


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: card.replace("private text", "our tickets"),
        lambda card: card.replace(" | ", "   |   ").replace("---|", " ----- |"),
        lambda card: card.replace(ROW, f"{ROW}\n{ROW}"),
        lambda card: "".join(line for line in card.splitlines(True) if "<!--" not in line),
    ],
    ids=["renamed", "formatted", "copied", "unmarked"],
)
def test_no_edit_keeps_a_score_beside_other_weights(edit):
    assert "0.0015" not in with_card(edit(OLD.text()), NEW)


def test_a_card_of_the_users_own_is_left_alone():
    mine = "---\nlicense: mit\n---\n# Mine\n\n## Scores\n\n| MMLU |\n|---|\n| 0.6123 |\n"
    mine += "\n# `mine` in W4A16, at last\n\n- **Size:** 3 GB\n- **W4A16:** small\n"
    mine += "\n## Where it runs\n\n- **vLLM:** on our H100\n"
    assert with_card(mine, NEW) is None and with_part(mine, "scores", "new") is None
