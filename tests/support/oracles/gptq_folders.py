"""`gptq_folders.py SITE JOBS`: GPTQModel and AutoRound each write folders, and run their own.

SITE is a site-packages folder that has torch. JOBS is a JSON file with the tokens to calibrate on,
the tokens to run, and the folders to write. Each folder's logits are saved as `FOLDER.pt`.
"""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock


def with_gptqmodel(model, folder, calibration, settings):
    """Quantize a model into `folder` with GPTQModel, and return what that loads from the folder."""
    import torch
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    backend = BACKEND.AWQ_TORCH if settings.get("method") == "awq" else BACKEND.GPTQ_TORCH
    writer = GPTQModel.load(model, config, dtype=torch.float16)
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration]
    writer.quantize(rows, batch_size=len(rows), backend=backend)
    writer.save(folder)
    return GPTQModel.load(folder, device="cpu", backend=backend, dtype=torch.float16)


def with_auto_round(model, folder, calibration, settings):
    """Quantize a model into `folder` with AutoRound, and return what that loads from the folder."""
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoRoundConfig

    storage = settings.pop("format")
    # Its model-free mode would start another process for each folder.
    quick = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    writer = AutoRound(model, device_map="cpu", **quick, **settings)
    _, saved = writer.quantize_and_save(f"{folder}-saved", format=storage)
    Path(saved).rename(folder)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, quantization_config=AutoRoundConfig(backend="torch")
    )


TOOLS = {"GPTQModel": with_gptqmodel, "AutoRound": with_auto_round}


def main(site, jobs_file):
    sys.path.append(site)  # It comes last, to supply only what this environment lacks.
    # This family alone imports torchvision, which GPTQModel doesn't list among its dependencies.
    sys.modules["gptqmodel.models.definitions.internvl_chat"] = MagicMock()
    import torch

    jobs = json.loads(Path(jobs_file).read_text())
    for job in jobs["folders"]:
        tool = TOOLS[job["tool"]]
        loaded = tool(job["model"], job["folder"], jobs["calibration"], job["settings"])
        with torch.no_grad():
            logits = loaded(torch.tensor(jobs["tokens"])).logits
        torch.save(logits.float(), f"{job['folder']}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
