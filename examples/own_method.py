"""Add a rounding method, and sweep it against distquant's own.

python examples/own_method.py [CALIBRATION_TEXT TEST_TEXT [MODEL]]
"""

import argparse

import torch

import distquant

CLIPPING_RATIOS = (1.0, 0.9, 0.8, 0.7)


def clipped(weight, inputs, weight_format):
    """Round an `[out, in]` matrix, clipping each group at the ratio that gives the least error.

    Each weight's error counts by the mean square of its input. The result is the codes,
    `[out, in]`, and the scales, `[out, groups]`.
    """
    group_size = weight_format.group_size
    largest_code = weight_format.codes.largest
    groups = weight.unflatten(1, (-1, group_size))  # [out, groups, group_size]
    importance = inputs.mean_square.view(-1, group_size)  # [groups, group_size]
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4)

    # These tensors have one more leading axis, for the ratios.
    scales = torch.stack([peaks * ratio / largest_code for ratio in CLIPPING_RATIOS])
    scales = scales.half().float()  # The format stores its scales in 16 bits.
    codes = (groups / scales).round().clamp(weight_format.lowest, largest_code)
    errors = ((codes * scales - groups).square() * importance).sum(-1, keepdim=True)

    best = errors.argmin(0, keepdim=True)
    best_codes = codes.take_along_dim(best, 0).squeeze(0)
    best_scales = scales.take_along_dim(best, 0).squeeze(0)
    return best_codes.flatten(1), best_scales.squeeze(-1)


distquant.register_rounding("clipped", clipped)

# `--plugin examples/own_method.py` registers the method and skips the sweep.
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Sweep a new rounding method against ours.")
    parser.add_argument("calibration_text", nargs="?", default="cnn_dailymail")
    parser.add_argument("test_text", nargs="?", default="wikitext")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()

    distquant.sweep(
        model=arguments.model,
        out="runs/own-method",
        recipe="w4",
        data=arguments.calibration_text,
        samples=16,
        grid={"rounding": ["nearest", "gptq", "clipped"], "seed": [0, 1]},
        eval={"data": arguments.test_text, "samples": 4},
    )
    print("The table is in runs/own-method/table.md, and the charts are in report.html there.")
