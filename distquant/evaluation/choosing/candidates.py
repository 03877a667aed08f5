"""Listing the recipes and mixes that a GPU's servers can run, from the model's config alone."""

from dataclasses import replace
from itertools import pairwise

from rich.filesize import decimal

from distquant.config import QuantizeConfig, group
from distquant.config.choosing import ChooseConfig
from distquant.config.gpus import compute_capability
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.budget import check_budget
from distquant.pipeline.export_size import exact_bytes
from distquant.quant.formats import FLOAT
from distquant.quant.plan import RECIPES, Plan
from distquant.store.decision import Candidate
from distquant.writers import gguf
from distquant.writers.consumers import Verdict, consumer_verdict
from distquant.writers.findings import BLACKWELL
from distquant.writers.hf import schemes as hf_schemes
from distquant.writers.modelopt import schemes as modelopt_schemes
from distquant.writers.request import SizeBudget, check_requests, resolve
from distquant.writers.servers import server_rules

_SCHEMES = {
    "hf": list(hf_schemes.SCHEMES),
    "modelopt": list(modelopt_schemes.SCHEMES),
    "gguf": [layer.scheme for layer in gguf.SCHEMES],
}
# Mixes lie between the neighbours of one ladder. A recipe that can't be had is stepped over.
_LADDERS = (
    ("w2", "w3", "w4", "w5", "w6", "w8"),
    ("nvfp4", "fp8"),
    ("q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "q8_0"),
)


def list_candidates(config: ChooseConfig, source: Source) -> list[Candidate]:
    """Return the candidates, smallest first. Those with a `refusal` come last.

    Refuse the command if no candidate is possible. `source` may be config-only.
    """
    recipes = [Candidate(name=name, settings={"recipe": name}) for name in _recipe_names(config)]
    for candidate in recipes:
        _check(candidate, config, source)
    possible = {candidate.name: candidate for candidate in recipes if not candidate.refusal}
    if not possible:
        refusals: dict[str | None, list[str]] = {}
        for candidate in recipes:
            refusals.setdefault(candidate.refusal, []).append(candidate.name)
        lines = [f"{', '.join(names)}: {refusal}" for refusal, names in refusals.items()]
        raise UserError("\n".join(["No recipe is possible.", *lines]))

    mixes = []
    for ladder in _LADDERS:
        rungs = [possible[name] for name in ladder if name in possible]
        for narrow, wide in pairwise(rungs):
            mixes += [_mix(narrow, wide, size, config) for size in _mix_sizes(narrow, wide, config)]
    # Two of gguf's mixes may be so near in size that they have one name. The later one serves.
    mixes = list({mix.name: mix for mix in mixes}.values())
    for candidate in mixes:
        _check(candidate, config, source)
    return sorted(recipes + mixes, key=lambda each: (each.refusal is not None, each.size_bytes))


def _recipe_names(config: ChooseConfig) -> list[str]:
    """Return the recipes of --among, or else all the quantized ones that the target stores."""
    if config.among:
        return list(dict.fromkeys(config.among))
    stored = _SCHEMES[config.target]
    return [
        name
        for name, recipe in RECIPES.items()
        if recipe.layer != FLOAT and recipe.layer.scheme in stored
    ]


def _mix_sizes(narrow: Candidate, wide: Candidate, config: ChooseConfig) -> list[int]:
    """Return the sizes at which to mix two neighbours: half way, and at --max-size.

    With no limit on KL, a mix that leaves some of the size unspent can't be the choice.
    """
    sizes = []
    if config.greatest_max_kl is not None:
        sizes.append((narrow.size_bytes + wide.size_bytes) // 2)
    if config.max_size is not None:
        sizes = [*(size for size in sizes if size < config.max_size), config.max_size]
    return [size for size in sizes if narrow.size_bytes < size < wide.size_bytes]


def _mix(narrow: Candidate, wide: Candidate, size: int, config: ChooseConfig) -> Candidate:
    """Return the candidate that spends this size on the layers that gain most."""
    place = "the limit" if size == config.max_size else decimal(size)
    if config.target == "gguf":  # Its budget chooses among all the types.
        return Candidate(name=f"mix at {place}", settings={"max_size": size})
    return Candidate(
        name=f"{narrow.name}+{wide.name} at {place}",
        settings={"recipe": narrow.name, "promote_to": wide.name, "max_size": size},
        between=[narrow.name, wide.name],
    )


def _check(candidate: Candidate, config: ChooseConfig, source: Source) -> None:
    """Fill in a candidate's size and servers, or else its refusal."""
    candidate.settings["rounding"] = config.rounding
    without_limit = replace(group(config, QuantizeConfig), max_size=None)
    job = replace(without_limit, **candidate.settings)
    try:
        (checked,) = check_requests([config.target], job, source, has_only_maxima=False)
        plan = checked.plan
        if isinstance(checked.request.choice, SizeBudget):
            # The layers are not chosen yet, so the servers are asked about every second group.
            plan = resolve(checked.request, source, checked.candidates(source.arch)[::2])
        candidate.servers = _servers_that_run(plan, config, source)
        check_budget(checked, source)
        candidate.size_bytes = job.max_size or exact_bytes(checked.export, source)
    except UserError as refusal:
        candidate.refusal = str(refusal)


def _servers_that_run(plan: Plan, config: ChooseConfig, source: Source) -> list[str]:
    """Return the servers that run a plan on the config's GPU. Refuse it if there is none."""
    servers = [name for name in server_rules(config.target) if name != "transformers"]
    verdicts = [consumer_verdict(name, config.target, plan, source) for name in servers]
    reasons = {verdict.consumer: _why_not(verdict, config.gpu) for verdict in verdicts}
    running = [name for name, reason in reasons.items() if reason is None]
    if running:
        return running

    # Where a server loads the files at all, it is only the GPU that stands in the way.
    loading = [verdict for verdict in verdicts if not verdict.obstacle] or verdicts
    raise UserError(" ".join(str(reasons[verdict.consumer]) for verdict in loading))


def _why_not(verdict: Verdict, gpu: str | None) -> str | None:
    """Say why a server would not run an export on this GPU as it is scored, or return None.

    A GPU on which the server would leave the inputs unquantized doesn't count.
    """
    if verdict.obstacle:
        return verdict.obstacle.describe(verdict.consumer)
    if gpu is None or verdict.gpus is None:
        return None

    capability = compute_capability(gpu)
    needed = replace(verdict.gpus, weights_only=None)
    if not needed.oldest <= capability <= (needed.newest or capability):
        return f"{verdict.consumer} needs {needed.describe()}."
    for remark in verdict.remarks:
        if capability >= BLACKWELL and remark.startswith("not on Blackwell"):
            return f"{verdict.consumer} runs it, but {remark}."
    return None
