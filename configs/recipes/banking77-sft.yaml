# Banking77 (PolyAI, CC BY 4.0) as chat: a customer's message in, one of 77 intents out. See docs/results.md.
#   tunecli train configs/recipes/banking77-sft.yaml data=PATH/train.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: banking77/train.csv
  columns: {prompt: text, completion: category}
  eval: 0.02
train:
  epochs: 2
  batch_size: 16
  learning_rate: 1e-3
