"""Score folders by lm-eval's own Hugging Face backend, on tasks from local files."""

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def evaluate(model, tasks, **options):
    """Return lm-eval's results, with each question's responses under `samples`."""
    backend = HFLM(str(model), dtype=torch.float32, device="cpu", batch_size=8)
    manager = TaskManager(include_defaults=False)
    names = [str(task) for task in tasks]
    return simple_evaluate(backend, tasks=names, task_manager=manager, bootstrap_iters=0, **options)
