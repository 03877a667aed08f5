"""The commands of docs/shipping.md, run by bash, down to the upload by the Hub's own client."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import local_tasks
import models
import peft
import pytest
from helpers import ROOT, distquant
from hub_standin import serve

pytestmark = [pytest.mark.slow, pytest.mark.needs("jq")]

PAGE = (ROOT / "docs/shipping.md").read_text()
SCRIPT = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
CONFIG = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def fine_tune(tiny, tmp_path, monkeypatch):
    """Fill the working folder with all that the page assumes."""
    monkeypatch.chdir(tmp_path)
    base = models.load(tiny(**models.TILED, max_position_embeddings=4096))
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained("my-lora")
    for name, texts in (("train", models.TEXTS[:16]), ("held-out", models.TEXTS[16:])):
        rows = [json.dumps({"text": text}) for text in texts]
        Path(f"{name}.jsonl").write_text("\n".join(rows))
    Path("long-documents.txt").write_text(" ".join(models.TEXTS[60:]))

    # Even a random model finds the shorter answer likelier.
    rows = [{"start": text[:40].strip()} for text in models.TEXTS[:8]]
    choices = {"doc_to_choice": ["yes", "not at all, by any means"], "doc_to_target": 0}
    local_tasks.write_task(tmp_path, "our_task", rows, output_type="multiple_choice", **choices)

    no_text = ("--smooth", "none", "--rounding", "nearest")
    distquant("quantize", "my-lora", "--out", "old", "--recipe", "w4", *no_text)
    Path("old/exports/hf-w4").rename("served-today")


def run_script(config):
    """Return the finished script, and the files that the Hub was sent."""
    shortened = config.replace("samples: 512", "samples: 8").replace("4096", "600")
    Path("ship.yaml").write_text(shortened + "among: [w4, w8, fp8]\n")
    with serve({}) as hub:
        variables = os.environ | hub.environment(Path.cwd() / "hub-home")
        variables |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_XET": "1"}
        variables |= {"HF_TOKEN": "hf_" + "made0up" * 5}
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
        done = subprocess.run(["bash", "-c", SCRIPT], env=variables, capture_output=True, text=True)
    return done, hub.repositories.get("my-org/my-model")


def test_the_page_uploads_an_export_whose_card_has_each_text_and_task(fine_tune):
    done, uploaded = run_script(CONFIG)
    assert done.returncode == 0, done.stderr[-3000:]
    (export,) = json.loads(Path("choice.json").read_text())["exports"]
    assert uploaded == {path.name: path.read_bytes() for path in Path(export["path"]).iterdir()}

    card = uploaded["README.md"].decode()
    assert "LoRA" in card and "| `our_task` | acc | 8 | 100.0% | 100.0% |" in card
    assert re.findall(r"passed at ([\d.]+)", card) == ["0.05", "0.08", "0.99"]
    report = Path("runs/mine/report.html").read_text()
    for words in ("my-lora, fingerprint", "train.jsonl", "held-out.jsonl", "our_task"):
        assert words in report
    assert "served-today" in done.stdout
    assert "passed at 0.05" in Path("runs/fp8/exports/hf-fp8-bfloat16/README.md").read_text()


def test_nothing_is_uploaded_if_the_gate_fails(fine_tune):
    done, uploaded = run_script(CONFIG.replace("max_kl: 0.05", "max_kl: 1e-9"))
    assert (done.returncode, uploaded) == (3, None)
