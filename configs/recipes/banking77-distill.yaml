# Continues banking77-short with a tuned 360M as its teacher, on Banking77 (PolyAI, CC BY 4.0). See docs/results.md.
#   tunecli train configs/recipes/banking77-distill.yaml data=PATH/train.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
method:
  name: distill
  teacher: runs/banking77-360m
adapter:
  from: runs/banking77-short
data:
  train: banking77/train.csv
  columns: {prompt: text, completion: category}
  eval: 0.03
train:
  max_steps: 40
  batch_size: 16
  learning_rate: 5e-4
