"""Add a rounding method, and sweep it against distquant's own.

python examples/own_method.py [CALIBRATION_TEXT TEST_TEXT [MODEL]]
"""

import sys

import torch

import distquant


def clipped(weight, inputs, fmt):
    """Each group takes the clipping with the least error, weighted by its inputs' power."""
    groups = weight.unflatten(1, (-1, fmt.group_size))
    power = inputs.mean_square.view(-1, fmt.group_size)
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    scales = torch.stack([peaks * ratio / fmt.codes.largest for ratio in (1.0, 0.9, 0.8, 0.7)])
    scales = scales.half().float()  # as the format stores them
    codes = (groups / scales).round().clamp(fmt.lowest, fmt.codes.largest)
    best = ((codes * scales - groups).square() * power).sum(-1, True).argmin(0, True)
    return codes.take_along_dim(best, 0)[0].flatten(1), scales.take_along_dim(best, 0)[0, ..., 0]


distquant.register_rounding("clipped", clipped)

if __name__ == "__main__":  # which `--plugin examples/own_method.py` leaves out
    defaults = ["cnn_dailymail", "wikitext", "HuggingFaceTB/SmolLM2-135M"]
    data, test, model = [*sys.argv[1:], *defaults[len(sys.argv) - 1 :]]
    grid = {"rounding": ["nearest", "gptq", "clipped"], "seed": [0, 1]}
    options = {"recipe": "w4", "samples": 16, "eval": {"data": test, "samples": 4}}
    distquant.sweep(model=model, data=data, out="runs/own-method", grid=grid, **options)
    print("The table is in runs/own-method/table.md, and the charts are in report.html there.")
