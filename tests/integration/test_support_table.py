"""docs/support.md, against the code and the tests that it speaks for."""

import models
import pytest
from helpers import ROOT

from distquant.config import TARGETS
from distquant.model.families import FAMILIES, LLAMA
from distquant.quant.plan import RECIPES
from tools import support_table
from tools.support_evidence import EVIDENCE, PROOFS, VLLM_RUNS
from tools.support_table import VARIANTS


def test_the_page_is_up_to_date():
    remedy = "run `python -m tools.support_table > docs/support.md`"
    assert (ROOT / "docs/support.md").read_text() == support_table.page(), remedy


@pytest.mark.parametrize("evidence", EVIDENCE, ids=lambda evidence: evidence.test)
def test_evidence_names_a_test_that_exists(evidence):
    sources = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert f"\ndef {evidence.test}(" in sources
    assert set(evidence.recipes) <= RECIPES.keys()
    assert set(evidence.rows or ()) <= models.CONFIGS.keys()


def test_every_family_has_the_test_model_that_its_claims_rest_on():
    rows = set()
    for family in FAMILIES:
        rows.update(row for row in VARIANTS.get(family, [family]) if "," not in row)
    assert rows <= models.CONFIGS.keys()
    assert rows <= VLLM_RUNS.keys(), "each family runs in vLLM once"


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_a_proof(target):
    assert PROOFS[target] in ("run", "matched")
    assert any(evidence.target == target and evidence.level is None for evidence in EVIDENCE)


@pytest.mark.slow
def test_a_new_family_is_claimed_only_where_a_test_takes_every_family(monkeypatch):
    monkeypatch.setitem(FAMILIES, "ernie4_5", LLAMA)
    monkeypatch.setattr(support_table, "FAMILIES", ["llama", "gemma", "ernie4_5"])
    monkeypatch.setitem(VARIANTS, "ernie4_5", {"ernie4_5": {"head_dim": 64}})
    target_tables, _, _ = support_table.page().partition("\n## Every")
    _, *sections = target_tables.split("\n## [")
    targets = [section.partition("]")[0] for section in sections if "ernie4_5" in section]
    assert targets == ["hf", "modelopt", "npz", "imatrix"]
