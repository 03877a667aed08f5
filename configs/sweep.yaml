# Score twelve combinations of settings, from one calibration.
#   distquant sweep configs/sweep.yaml
model: HuggingFaceTB/SmolLM2-135M
out: runs/sweep
dtype: float32
samples: 32
grid:
  recipe: [int8, int8-static]
  alpha: [0.5, 0.8, auto]
  smooth: [all, norms]
eval:
  data: wikitext
  samples: 8
