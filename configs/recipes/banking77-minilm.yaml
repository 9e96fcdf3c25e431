# Banking77 (PolyAI, CC BY 4.0) on the classifier that `init` chooses, as the start of a sweep. See docs/results.md.
#   tunecli sweep configs/recipes/banking77-minilm.yaml data=PATH/train.csv train.learning_rate=5e-4,1.5e-3,4e-3
model: sentence-transformers/all-MiniLM-L6-v2
method: classify
data:
  train: banking77/train.csv
  eval: 0.1
train:
  epochs: 3
  batch_size: 32
