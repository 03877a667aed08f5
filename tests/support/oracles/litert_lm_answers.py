"""Greedy text from Google's LiteRT-LM: a JSON list of cases in, one of answers out.

It has a process of its own because it brings a second copy of LiteRT, and aborts on a bad file.
"""

import json
import sys
from pathlib import Path

import litert_lm

GREEDY = litert_lm.SamplerConfig(top_k=1)


def complete(engine, text, length, templated=False):
    """Return a session's continuation of a text. If `templated`, the text is a user's message."""
    with engine.create_session(
        apply_prompt_template=templated, sampler_config=GREEDY, max_output_tokens=length
    ) as session:
        session.run_prefill([text])
        return session.run_decode().texts[0]


def converse(engine, messages, length):
    """Send each message in a conversation, and return each reply with the tokens used so far."""
    history = [message for message in messages if message["role"] == "system"]
    turns = []
    with engine.create_conversation(
        messages=history, sampler_config=GREEDY, max_output_tokens=length
    ) as conversation:
        for message in messages[len(history) :]:
            reply = conversation.send_message(message)
            text = "".join(part["text"] for part in reply["content"])
            turns.append({"text": text, "tokens": conversation.token_count})
    return turns


def answer(case):
    """Load the bundle `case["file"]`, and answer whichever of these keys the case has.

    `tokenize`, `prompts` and `framed` are lists of texts to encode, to continue, and to answer as
    a user's message. `chats` is a list of conversations. `length` limits each answer's tokens.
    """
    length = case.get("length", 12)
    with litert_lm.Engine(
        case["file"],
        litert_lm.Backend.CPU(thread_count=1),
        max_num_tokens=case.get("context"),
        cache_dir=case.get("cache", ":nocache"),
    ) as engine:
        return {
            "start": engine.bos_token_id,
            "stops": engine.eos_token_ids,
            "ids": [engine.tokenize(text) for text in case.get("tokenize", [])],
            "texts": [complete(engine, text, length) for text in case.get("prompts", [])],
            "framed": [
                complete(engine, text, length, templated=True) for text in case.get("framed", [])
            ],
            "chats": [converse(engine, chat, length) for chat in case.get("chats", [])],
        }


if __name__ == "__main__":
    answers = [answer(case) for case in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps(answers))
