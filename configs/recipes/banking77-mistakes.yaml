# DPO on the wrong answers that banking77-short gives to Banking77 (PolyAI, CC BY 4.0). See docs/results.md.
#   tunecli train configs/recipes/banking77-mistakes.yaml data=mistakes.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
method:
  name: dpo
  sft_weight: 5
adapter:
  from: runs/banking77-short
data:
  train: mistakes.jsonl
  eval: none
train:
  epochs: 1
  learning_rate: 5e-4
