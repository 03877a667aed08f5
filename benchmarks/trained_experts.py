"""Train a tiny model with experts for a few minutes: python -m benchmarks.trained_experts OUT DATA

Random experts are all alike and equally busy. With no loss to balance them, trained ones aren't.
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

STEPS, BATCH, LENGTH, VOCAB, EXPERTS = 1500, 2, 512, 1024, 16
HELD_OUT = 10  # the last articles

out, lines = Path(sys.argv[1]), Path(sys.argv[2]).read_text("utf-8").splitlines()
articles = [json.loads(line)["article"] for line in lines]
words = ByteLevelBPETokenizer()
words.train_from_iterator(articles[:-HELD_OUT], VOCAB, special_tokens=["<s>"], show_progress=False)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, eos_token="<s>")
tokens = torch.tensor(tokenizer("<s>".join(articles[:-HELD_OUT])).input_ids)

torch.manual_seed(0)
sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 3}
sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": VOCAB}
config = Qwen3MoeConfig(**sizes, num_experts=EXPERTS, num_experts_per_tok=2, norm_topk_prob=True)
model = Qwen3MoeForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS, pct_start=0.1)
for starts in torch.randint(len(tokens) - LENGTH, (STEPS, BATCH, 1)):
    batch = tokens[starts + torch.arange(LENGTH)]
    (loss := model(batch, labels=batch).loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step(), schedule.step(), optimizer.zero_grad()

with torch.no_grad():
    routed = model(tokens[: 16 * LENGTH].view(16, -1), output_router_logits=True).router_logits
chosen = [logits.topk(2).indices.flatten() for logits in routed]
shares = torch.cat([each.bincount(minlength=EXPERTS) for each in chosen]) / (16 * LENGTH)
model.save_pretrained(out)
tokenizer.save_pretrained(out)
(out / "held-out.txt").write_text("\n\n".join(articles[-HELD_OUT:]), "utf-8")
(out / "usage.txt").write_text(
    f"Last loss {loss.item():.2f}. Of {len(shares)} experts, {int((shares < 0.005).sum())} get "
    f"under 0.5% of the tokens, and the busiest gets {shares.max():.0%}."
)
