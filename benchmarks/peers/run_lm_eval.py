"""Score some models on some tasks by lm-eval's Hugging Face backend, in one process.

It prints each model's accuracies as JSON.
"""

import argparse
import json

import datasets
import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--tasks", nargs="+")
parser.add_argument("--batch-size", type=int)
options = parser.parse_args()

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
manager = TaskManager(include_defaults=False)
results = []
for model in options.models:
    backend = HFLM(model, dtype=torch.float32, device="cpu", batch_size=options.batch_size)
    marked = simple_evaluate(backend, tasks=options.tasks, task_manager=manager, bootstrap_iters=0)
    results.append(marked["results"])
print(json.dumps(results))
