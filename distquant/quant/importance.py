"""The sums of each site's squared inputs, which a result stores for an importance matrix."""

from distquant.model.layout import Tensors
from distquant.quant.statistics import Statistics

IMPORTANCE = "importance/"  # The keys of these tensors begin with this.


def importance_keys(site: str) -> tuple[str, str]:
    """Return the keys of a site's sums and of its counts. A stack of experts stays one tensor."""
    name = IMPORTANCE + site.replace("*", "")
    return f"{name}.sums", f"{name}.counts"


def importance_tensors(statistics: Statistics) -> Tensors:
    """Return each site's sums, [experts or 1, channels], and token counts, [experts or 1, 1]."""
    stored = {}
    for name, site in statistics.sites.items():
        counts = site.tokens.float().reshape(-1, 1)
        sums_key, counts_key = importance_keys(name)
        stored[sums_key] = site.with_first_tokens().mean_square * counts
        stored[counts_key] = counts
    return stored
