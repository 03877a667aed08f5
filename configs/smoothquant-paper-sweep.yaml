# Repeat SmoothQuant's published experiment. It calibrates on 512 Pile documents, shuffled with seed
# 42 and cut at 512 tokens. Weights have per-channel scales and inputs have per-token scales. It
# scores all of WikiText-2's test split, in windows of 2,048 tokens.
#   distquant sweep configs/smoothquant-paper-sweep.yaml
#
# The published perplexities are, as 16-bit / W8A8 (alpha):
#   Llama-2-7B 5.474 / 5.515 (0.85)    Llama-2-13B 4.950 / 4.929 (0.85)   Llama-3-8B 6.138 / 6.258 (0.85)
#   Mistral-7B 5.253 / 5.277 (0.8)     Falcon-7B 6.590 / 6.629 (0.6)
#   Llama-2-70B 3.320 / 3.359 (0.9)    Llama-3-70B 2.857 / 2.982 (0.85)   Falcon-40B 5.228 / 5.255 (0.7)
#
# This differs in two ways: the paper also rounds the inputs of attention's products, and our
# shuffle picks other documents. Add the last row's models to the grid if you have the time and
# the disk.
out: runs/smoothquant-paper
data: pileval
seed: 42
samples: 512
seq_len: 512
dtype: bfloat16
recipe: int8
smooth: norms
grid:
  model:
    - meta-llama/Llama-2-7b-hf
    - meta-llama/Llama-2-13b-hf
    - meta-llama/Meta-Llama-3-8B
    - mistralai/Mistral-7B-v0.1
    - tiiuae/falcon-7b
  alpha: [0.6, 0.7, 0.8, 0.85, 0.9]
eval:
  data: wikitext
  seq_len: 2048
  samples: 1000 # The split fills fewer windows than this, so all of it is scored.
