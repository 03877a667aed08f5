# One calibration, and each target's default recipe. Needs the `mediapipe` extra.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/every-target
samples: 32
export: [hf, tensorrt-llm, npz, meta, meta-chunks, mediapipe]
tp: 3
shards: 3
