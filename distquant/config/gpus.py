"""Reading a GPU's name, as people type it, into its NVIDIA compute capability."""

import re

# Compute capabilities are written as SM numbers, so 8.9 is 89.
_BY_MODEL = {
    70: "v100",
    75: "t4 t4g",
    80: "a100 a800 a30",
    86: "a2 a10 a10g a16 a40 a2000 a4000 a4500 a5000 a5500 a6000",
    89: "l2 l4 l20 l40 l40s",
    90: "h20 h100 h200 h800 gh200",
    100: "b100 b200 gb200",
    103: "b300 gb300",
    121: "gb10",
}
_BY_GENERATION = {
    "volta": 70,
    "turing": 75,
    "ampere": 80,
    "ada": 89,
    "hopper": 90,
    "blackwell": 100,
}
_BY_GEFORCE_SERIES = {"20": 75, "30": 86, "40": 89, "50": 120}
_RTX_PRO = 120

_STATED = re.compile(r"sm[ _-]?(\d{2,3})[af]?|(\d{1,2})\.(\d)")
# A GeForce's number ends in 50 to 90. One that ends in 000 is a workstation's, of any generation.
_GEFORCE = re.compile(r"(?:rtx)?([2-5]0)[5-9]0(?:ti|d|super)?")


def compute_capability(name: str) -> int:
    """Return the SM number of a GPU such as `a100-80gb`, `NVIDIA GeForce RTX 4090` or `sm_90`."""
    typed = name.strip().lower()
    stated = _STATED.fullmatch(typed)
    if stated:
        return int("".join(part for part in stated.groups() if part))

    words = re.findall(r"[a-z0-9]+", typed)
    if words[:2] == ["rtx", "pro"] or words[1:3] == ["rtx", "pro"]:
        return _RTX_PRO
    for word in words:
        geforce = _GEFORCE.fullmatch(word)
        if geforce:
            return _BY_GEFORCE_SERIES[geforce[1]]
        for capability, models in _BY_MODEL.items():
            if word.removeprefix("rtx") in models.split():
                return capability
    for word in words:
        if word in _BY_GENERATION:
            return _BY_GENERATION[word]
    raise ValueError(
        "name an NVIDIA GPU, such as H100, A100, L4 or RTX 4090, or give its compute capability, "
        "such as sm_90. For any other hardware, use --export gguf with no --gpu"
    )


def parse_gpu(text: str) -> str:
    """Parse a GPU's name, which is kept as it was typed. Refuse one that is not known."""
    compute_capability(text)
    return text
