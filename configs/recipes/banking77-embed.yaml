# Banking77 (PolyAI, CC BY 4.0) as pairs of messages with the same intent. See docs/results.md.
#   scripts/recipe-data neighbours PATH/train.csv neighbours.jsonl
#   tunecli train configs/recipes/banking77-embed.yaml data=neighbours.jsonl
model: sentence-transformers/all-MiniLM-L6-v2
method: embed
data:
  train: neighbours.jsonl
  eval: 0.02
  limit: 5000
train:
  batch_size: 64
  learning_rate: 2e-3
