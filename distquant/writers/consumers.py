"""Which programs load an export, and how. The summary, the dry run, the model card and
docs/support.md all print this one table, and an export that nothing loads is refused by it.

Each target's rules are in its `SERVERS`: see `servers.py`.
"""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.hf_classes import loader_name
from distquant.writers.servers import Obstacle, Option, Unchecked, servers_of

_SERVE = {
    "vLLM": "vllm serve {}",
    "SGLang": "python -m sglang.launch_server --model-path {}",
    "TensorRT-LLM": "trtllm-serve {} --backend pytorch",
}
_LM_EVAL_MODELS = {"vLLM": "vllm", "transformers": "hf"}


@dataclass
class Verdict:
    """What one consumer makes of an export."""

    consumer: str
    obstacle: str | None = None  # why it gets no command
    checked: bool = True  # False if it gets a command that nobody has checked for this model
    options: dict[str, str] = field(default_factory=dict)  # those that its command needs
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Support:
    """Every consumer's verdict on one export. It has none for a target that no server loads."""

    source: Source
    verdicts: list[Verdict]
    notes: list[str]  # sentences that hold in every consumer

    @property
    def able(self) -> dict[str, Verdict]:
        """The consumers that get a command, by name."""
        return {verdict.consumer: verdict for verdict in self.verdicts if not verdict.obstacle}

    @property
    def library(self) -> str | None:
        """The `library_name` of a model card, from which the hub writes its own usage snippet.
        That snippet passes no options, so a consumer that needs none comes first."""
        names = [name for name in ("transformers", *_SERVE) if name in self.able]
        names.sort(key=lambda name: bool(self.able[name].options))
        return names[0].lower() if names else None

    def brief(self) -> str:
        """Such as `Runs in transformers; not checked in vLLM`."""
        checked = [name for name, verdict in self.able.items() if verdict.checked]
        unchecked = [name for name in self.able if name not in checked]
        if not unchecked:
            return f"Runs in {', '.join(checked)}"
        if not checked:
            return f"Not checked in {', '.join(unchecked)}, and runs nowhere else"
        return f"Runs in {', '.join(checked)}; not checked in {', '.join(unchecked)}"

    def lines(self, folder: Path) -> list[str]:
        """A line for each consumer, with its command or the reason why it has none."""
        return [f"{each.consumer}: {self._advice(each, folder)}" for each in self.verdicts]

    def lm_eval(self, folder: Path) -> str | None:
        """The command that scores a text generator on tasks, if a consumer of lm-eval's runs it."""
        able = [self.able[name] for name in _LM_EVAL_MODELS if name in self.able]
        if not (able and self.source.generates):
            return None
        verdict = max(able, key=lambda each: each.checked)
        options = {"pretrained": str(folder)} | verdict.options
        arguments = shlex.quote(",".join(f"{name}={value}" for name, value in options.items()))
        model = _LM_EVAL_MODELS[verdict.consumer]
        return f"lm_eval --model {model} --model_args {arguments} --tasks lambada_openai"

    def _advice(self, verdict: Verdict, folder: Path) -> str:
        if verdict.obstacle:
            return verdict.obstacle
        options = verdict.options.items()
        if verdict.consumer == "transformers":
            arguments = [repr(str(folder)), *(f"{name}={value!r}" for name, value in options)]
            command = f"{loader_name(self.source)}.from_pretrained({', '.join(arguments)})"
        else:
            flags = [f"--{name.replace('_', '-')} {value}" for name, value in options]
            command = " ".join([_SERVE[verdict.consumer].format(shlex.quote(str(folder))), *flags])
        return f"{command}  # {'; '.join(verdict.remarks)}" if verdict.remarks else command


def support_of(target: str, plan: Plan, source: Source) -> Support:
    """Reads no weights, so it can be asked before there are any."""
    verdicts = [verdict_of(consumer, target, plan, source) for consumer in servers_of(target)]
    return Support(source, verdicts, _notes(plan, source, is_served=bool(verdicts)))


def verdict_of(consumer: str, target: str, plan: Plan, source: Source) -> Verdict:
    """Stop at the first obstacle, since the later findings may be slow to make."""
    verdict = Verdict(consumer)
    for finding in servers_of(target)[consumer](plan, source.in_type(plan.dtype)):
        if isinstance(finding, Obstacle):
            return Verdict(consumer, finding.reason)
        if isinstance(finding, Option):
            verdict.options[finding.name] = finding.value
        elif isinstance(finding, Unchecked):
            verdict.checked = False
            verdict.remarks.append(finding.remark)
        else:
            verdict.remarks.append(finding)
    return verdict


def check_consumed(target: str, plan: Plan, source: Source) -> None:
    """Refuse an export for servers that every consumer would fail on, or run as another model."""
    reasons = []
    # transformers is asked last, since its verdict may take a trial load.
    for name in sorted(servers_of(target), key=lambda name: name == "transformers"):
        obstacle = verdict_of(name, target, plan, source).obstacle
        if obstacle is None:
            return
        reasons.append(f"{name}: {obstacle}.")
    if reasons:
        raise UserError(
            f"Nothing would load this `{source.arch.model_type}` as {target}:{plan.name}. "
            f"{' '.join(reasons)} A sweep with no `export` can still score the recipe."
        )


def _notes(plan: Plan, source: Source, is_served: bool) -> list[str]:
    notes = []
    # What was trained beside the source relies on its inner values, and not only on its logits.
    if source.rotated:
        notes.append(
            "Its hidden states are rotated, so the source's EAGLE and Medusa draft models and its "
            "LoRA adapters no longer fit. To use those, leave out --rotate."
        )
    elif is_served and plan.is_smoothed:
        notes.append(
            "Smoothing rescales its layers' inputs, so the source's LoRA adapters no longer fit. "
            "Quantize the adapter itself, or use --smooth none."
        )
    # No command has that flag, since running a repository's code is the user's decision.
    if is_served and _tokenizer_is_code(source):
        notes.append(
            "Its tokenizer is code in this folder. If you trust it, add your server's flag for "
            "that, such as --trust-remote-code, without which it won't start."
        )
    return notes


def _tokenizer_is_code(source: Source) -> bool:
    files = source.companions()
    if "tokenizer.json" in files or "tokenizer_config.json" not in files:
        return False
    return "auto_map" in read_json(files["tokenizer_config.json"])
