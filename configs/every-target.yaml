# Export to six targets from one calibration, each with its default recipe. This needs the
# `mediapipe` extra.
#   distquant quantize --config configs/every-target.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/every-target
samples: 32
export: [hf, tensorrt-llm, npz, meta, meta-chunks, mediapipe]
tp: 3
shards: 3
