"""Loads exports in transformers 4. Its one argument is a site-packages folder that has torch.

Each line of input is `[FUNCTION, FOLDER, INPUT]` in JSON, and each line of output the answer.
"""

import json
import sys
import traceback


def logits(folder, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    # This release's other kernels leave out Gemma 2's cap, and GPT-2's scaling by layer.
    if model.config.model_type in ("gemma2", "gpt2"):
        model.set_attn_implementation("eager")
    return model(torch.tensor(tokens)).logits.tolist()


def tokenized(folder, texts):
    """Return all that a server asks of a tokenizer. The tests also call this in transformers 5."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = dict(tokenizer(texts))
    chat = [{"role": "user", "content": texts[0]}]
    rendered_chat = None
    if tokenizer.chat_template:
        rendered_chat = tokenizer.apply_chat_template(chat, tokenize=False)
    return {
        "encoded": encoded,
        "decoded": tokenizer.batch_decode(encoded["input_ids"], skip_special_tokens=True),
        "special": sorted(tokenizer.all_special_tokens),
        "named": [getattr(tokenizer, f"{n}_token", None) for n in ("bos", "eos", "pad", "image")],
        "padding_side": tokenizer.padding_side,
        "chat": rendered_chat,
    }


def rope(folder, _):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    return [config.rope_theta, config.rope_scaling]


def main(site):
    sys.path.append(site)  # It comes last, to supply only what this environment lacks.
    sys.modules["accelerate"] = None  # That release needs a newer hub library.
    import transformers

    assert transformers.__version__.startswith("4.57.")
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            answer = {"value": globals()[function](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
