# Apply SmoothQuant as it was published: only to the two inputs that follow a norm, with one alpha,
# and calibrated on Pile text that is shuffled with seed 42.
#   distquant quantize --config configs/smoothquant-paper.yaml
model: meta-llama/Llama-2-7b-hf
out: runs/llama-2-7b-smoothquant
recipe: int8
smooth: norms
alpha: 0.85
data: pileval
seed: 42
