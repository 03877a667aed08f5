# SmoothQuant as published: the two norm-fed sites, one alpha, Pile text shuffled with seed 42.
model: meta-llama/Llama-2-7b-hf
out: runs/llama-2-7b-smoothquant
recipe: int8
smooth: norms
alpha: 0.85
data: pileval
seed: 42
