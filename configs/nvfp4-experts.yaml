# Quantize a large mixture of experts in the usual way. The routed experts are nearly all of its
# weights, and take NVFP4. Attention, shared experts and dense blocks run on every token, and
# take FP8.
#   distquant quantize --config configs/nvfp4-experts.yaml
model: Qwen/Qwen3-235B-A22B
out: runs/qwen3-235b-nvfp4
recipe: fp8
layers:
  - experts=nvfp4
