"""Which programs load an export, with which command, and on which GPUs.

The summary, the dry run, the model card and docs/support.md all print these verdicts, and an export
that nothing loads is refused by them. The rules behind them are each `Writer`'s `servers`.
"""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.findings import Gpus, MainFile, Obstacle, Option, Unchecked
from distquant.writers.hf_classes import loader_name
from distquant.writers.servers import server_rules

_SERVE_COMMANDS = {
    "vLLM": "vllm serve {}",
    "SGLang": "python -m sglang.launch_server --model-path {}",
    "TensorRT-LLM": "trtllm-serve {} --backend pytorch",
    "llama.cpp": "llama-server --jinja -m {}",
    "Ollama": "ollama create my-model -f {} && ollama run my-model",
}
# These compute on a CPU too, and have a kernel for every format on each kind of GPU.
_RUN_ANYWHERE = ("transformers", "llama.cpp", "Ollama")
# These are lm-eval's names for the consumers that it can drive, with the faster one first.
_LM_EVAL_MODELS = {"vLLM": "vllm", "transformers": "hf"}


@dataclass
class Verdict:
    """What one consumer, such as vLLM or transformers, makes of an export."""

    consumer: str
    obstacle: Obstacle | None = None  # If there is one, the consumer gets no command.
    checked: bool = True  # It is False for a command that nobody has checked for this model.
    options: dict[str, str] = field(default_factory=dict)  # The command needs these.
    remarks: list[str] = field(default_factory=list)
    gpus: Gpus | None = None  # It is None if no limit is known.
    file: str | None = None  # The command names this file, and not the folder.


@dataclass(frozen=True)
class Support:
    """Every consumer's verdict on one export. A target that no server loads has no verdicts."""

    source: Source
    verdicts: list[Verdict]
    notes: list[str]  # These sentences hold in every consumer.

    @property
    def usable(self) -> dict[str, Verdict]:
        """The verdicts of the consumers that get a command, by the consumer's name."""
        return {verdict.consumer: verdict for verdict in self.verdicts if not verdict.obstacle}

    @property
    def library(self) -> str | None:
        """The `library_name` for a model card, from which the Hub writes its usage snippet.

        That snippet passes no options, so a consumer that needs none is preferred.
        """
        usable = self.usable
        if "llama.cpp" in usable:
            return "gguf"
        names = [name for name in ("transformers", *_SERVE_COMMANDS) if name in usable]
        if not names:
            return None
        without_options = [name for name in names if not usable[name].options]
        return (without_options or names)[0].lower()

    def runs_on(self) -> dict[str, str]:
        """Name the hardware for each consumer that gets a command, or "" if no limit is known."""
        hardware = {}
        for name, verdict in self.usable.items():
            if name in _RUN_ANYWHERE:
                hardware[name] = "any GPU or CPU"
            else:
                hardware[name] = verdict.gpus.describe() if verdict.gpus else ""
        return hardware

    def brief(self) -> str:
        """Sum up the verdicts in one line, such as `Runs in transformers; not checked in vLLM`."""
        checked = ", ".join(name for name, verdict in self.usable.items() if verdict.checked)
        unchecked = ", ".join(name for name, verdict in self.usable.items() if not verdict.checked)
        if not unchecked:
            return f"Runs in {checked}"
        if not checked:
            return f"Not checked in {unchecked}, and runs nowhere else"
        return f"Runs in {checked}; not checked in {unchecked}"

    def lines(self, folder: Path) -> list[str]:
        """Return a line for each consumer: its command for `folder`, or why it has none."""
        lines = []
        for verdict in self.verdicts:
            if verdict.obstacle:
                lines.append(verdict.obstacle.describe(verdict.consumer))
                continue
            line = f"{verdict.consumer}: {self._command(verdict, folder)}"
            if verdict.remarks:
                line += f"  # {'; '.join(verdict.remarks)}"
            lines.append(line)
        return lines

    def lm_eval(self, folder: Path) -> str | None:
        """Return the lm-eval command that scores `folder` on a task, or None if there is none."""
        candidates = [self.usable[name] for name in _LM_EVAL_MODELS if name in self.usable]
        if not candidates or not self.source.generates:
            return None
        checked = [verdict for verdict in candidates if verdict.checked]
        verdict = (checked or candidates)[0]

        options = {"pretrained": str(folder)} | verdict.options
        model_args = shlex.quote(",".join(f"{name}={value}" for name, value in options.items()))
        model = _LM_EVAL_MODELS[verdict.consumer]
        return f"lm_eval --model {model} --model_args {model_args} --tasks lambada_openai"

    def _command(self, verdict: Verdict, folder: Path) -> str:
        """Return the shell command that serves `folder`, or for transformers a line of Python."""
        if verdict.consumer == "transformers":
            arguments = [repr(str(folder))]
            arguments += [f"{name}={value!r}" for name, value in verdict.options.items()]
            return f"{loader_name(self.source)}.from_pretrained({', '.join(arguments)})"

        path = folder / verdict.file if verdict.file else folder
        command = _SERVE_COMMANDS[verdict.consumer].format(shlex.quote(str(path)))
        flags = [f"--{name.replace('_', '-')} {value}" for name, value in verdict.options.items()]
        return " ".join([command, *flags])


def assess_support(target: str, plan: Plan, source: Source) -> Support:
    """Return every consumer's verdict on an export. No weights are read, so none need exist."""
    verdicts = [
        consumer_verdict(consumer, target, plan, source) for consumer in server_rules(target)
    ]
    return Support(source, verdicts, _notes(plan, source, is_for_servers=bool(verdicts)))


def consumer_verdict(consumer: str, target: str, plan: Plan, source: Source) -> Verdict:
    """Apply a target's rules for one consumer, and gather their findings into a verdict."""
    rules = server_rules(target)[consumer]
    verdict = Verdict(consumer)
    for finding in rules(plan, source.in_type(plan.dtype)):
        if isinstance(finding, Obstacle):
            # Later findings may be slow to make, and would change nothing.
            return Verdict(consumer, finding)
        if isinstance(finding, Option):
            verdict.options[finding.name] = finding.value
        elif isinstance(finding, MainFile):
            verdict.file = finding.name
        elif isinstance(finding, Unchecked):
            verdict.checked = False
            verdict.remarks.append(finding.remark)
        elif isinstance(finding, Gpus):
            verdict.gpus = finding
        else:
            verdict.remarks.append(finding)
    return verdict


def check_some_consumer_loads(target: str, plan: Plan, source: Source) -> None:
    """Refuse an export for servers that every consumer would fail on, or run as another model."""
    # transformers is asked last, since its verdict may take a trial load.
    consumers = sorted(server_rules(target), key=lambda name: name == "transformers")
    if consumers:
        refuse_if_all_fail(consumers, target, plan, source, opening="Nothing would load")


def refuse_if_all_fail(
    consumers: list[str], target: str, plan: Plan, source: Source, opening: str
) -> None:
    """Refuse an export if each of these consumers has an obstacle, and give all their reasons.

    `opening` starts the message, as in "Nothing would load this `llama` as hf:w4".
    """
    reasons = []
    for consumer in consumers:
        obstacle = consumer_verdict(consumer, target, plan, source).obstacle
        if obstacle is None:
            return
        reasons.append(obstacle.describe(consumer))
    raise UserError(
        f"{opening} this `{source.arch.model_type}` as {target}:{plan.name}. "
        f"{' '.join(reasons)} A sweep with no `export` can still score the recipe."
    )


def _notes(plan: Plan, source: Source, is_for_servers: bool) -> list[str]:
    """Return the warnings about an export that hold whichever consumer loads it."""
    notes = []
    # What was trained beside the source relies on its inner values, and not only on its logits.
    if source.rotated:
        notes.append(
            "The model's hidden states are rotated, so the source's EAGLE and Medusa draft models "
            "and its LoRA adapters no longer fit. To use those, leave out --rotate."
        )
    elif is_for_servers and plan.is_smoothed:
        notes.append(
            "Smoothing rescales the layers' inputs, so the source's LoRA adapters no longer fit. "
            "Quantize the adapter itself, or use --smooth none."
        )

    if plan.head_recipe and plan.head_recipe.smoothed:
        notes.append(
            "Smoothing the head rescales the final hidden states, so draft models that read those "
            "no longer fit. To use one, give --head float."
        )
    if plan.head_recipe and source.tied:
        notes.append(
            "The source's head is tied to its embedding, which stays in float. So this export is "
            "larger than with a float head, though a server reads fewer bytes for each token."
        )

    # No command has that flag, since running a repository's code is the user's decision.
    if is_for_servers and _tokenizer_is_code(source):
        notes.append(
            "The tokenizer is Python code in this folder, so a server won't start until you allow "
            "that. If you trust the code, add a flag such as --trust-remote-code."
        )
    return notes


def _tokenizer_is_code(source: Source) -> bool:
    """Return whether the tokenizer can be loaded only by running the model's own Python code."""
    files = source.side_files()
    if "tokenizer.json" in files or "tokenizer_config.json" not in files:
        return False
    return "auto_map" in read_json(files["tokenizer_config.json"])
