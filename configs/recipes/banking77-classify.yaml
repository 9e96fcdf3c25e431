# Banking77 (PolyAI, CC BY 4.0) as a classifier on a sentence-embedding model. See docs/results.md.
#   tunecli train configs/recipes/banking77-classify.yaml data=PATH/train.csv
model: sentence-transformers/all-mpnet-base-v2
method: classify
data:
  train: banking77/train.csv
  eval: 0.02
train:
  epochs: 2
  batch_size: 16
  learning_rate: 1e-3
  head_learning_rate: 1e-2
