# Quantize the weights, the activations and the KV cache to FP8, for vLLM or SGLang.
#   distquant quantize --config configs/fp8-server.yaml
model: meta-llama/Llama-3.1-8B-Instruct
out: runs/llama-8b-fp8
recipe: fp8
kv_cache: fp8
data: cnn_dailymail
samples: 512
