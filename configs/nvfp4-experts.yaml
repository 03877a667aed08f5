# distquant quantize MODEL --config configs/nvfp4-experts.yaml --out RUN
# The usual mix for a large model with experts. Routed experts are nearly all of its weights, and
# take NVFP4. Attention, shared experts and dense blocks run on every token, and take FP8.
recipe: fp8
layers:
  - experts=nvfp4
