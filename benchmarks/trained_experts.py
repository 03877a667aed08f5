"""Train a tiny model with experts for a few minutes: python -m benchmarks.trained_experts OUT DATA

Random experts are all alike and equally busy. With no loss to balance them, trained ones aren't.
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

STEPS = 1500
LEARNING_RATE = 3e-3
BATCH_ROWS = 2
ROW_TOKENS = 512
VOCABULARY_SIZE = 1024
EXPERTS = 16
EXPERTS_PER_TOKEN = 2
HELD_OUT_ARTICLES = 10
IDLE_SHARE = 0.005  # An expert that gets a smaller share of the tokens counts as nearly idle.
SEPARATOR = "<s>"


def train_tokenizer(articles: list[str]) -> PreTrainedTokenizerFast:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        articles, VOCABULARY_SIZE, special_tokens=[SEPARATOR], show_progress=False
    )
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=SEPARATOR)


def build_model() -> Qwen3MoeForCausalLM:
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        moe_intermediate_size=128,
        num_experts=EXPERTS,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        norm_topk_prob=True,
    )
    return Qwen3MoeForCausalLM(config)


def train(model: Qwen3MoeForCausalLM, tokens: torch.Tensor) -> float:
    """Train a model on random windows of one long token sequence, and return the last loss."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEPS, pct_start=0.1)
    for starts in torch.randint(len(tokens) - ROW_TOKENS, (STEPS, BATCH_ROWS, 1)):
        batch = tokens[starts + torch.arange(ROW_TOKENS)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def expert_shares(model: Qwen3MoeForCausalLM, batch: torch.Tensor) -> torch.Tensor:
    """Return the share of a batch's tokens that each expert gets, as [blocks * experts]."""
    token_counts = []
    for logits in model(batch, output_router_logits=True).router_logits:
        chosen_experts = logits.topk(EXPERTS_PER_TOKEN).indices.flatten()
        token_counts.append(chosen_experts.bincount(minlength=EXPERTS))
    return torch.cat(token_counts) / batch.numel()


def main(out: Path, data: Path) -> None:
    articles = [json.loads(line)["article"] for line in data.read_text("utf-8").splitlines()]
    training_articles = articles[:-HELD_OUT_ARTICLES]
    tokenizer = train_tokenizer(training_articles)
    tokens = torch.tensor(tokenizer(SEPARATOR.join(training_articles)).input_ids)

    torch.manual_seed(0)
    model = build_model()
    last_loss = train(model, tokens)
    shares = expert_shares(model, tokens[: 16 * ROW_TOKENS].view(-1, ROW_TOKENS))
    idle_experts = int((shares < IDLE_SHARE).sum())

    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    (out / "held-out.txt").write_text("\n\n".join(articles[-HELD_OUT_ARTICLES:]), "utf-8")
    (out / "usage.txt").write_text(
        f"The last loss is {last_loss:.2f}. Of {len(shares)} experts, {idle_experts} get under "
        f"{IDLE_SHARE:.1%} of the tokens, and the busiest gets {shares.max():.0%}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
