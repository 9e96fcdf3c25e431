# NLU++'s hotels domain (labelled by PolyAI; Casanueva et al., 2022; CC BY 4.0), with any number of intents a row.
# Its folds are joined in one file, with the columns `text` and `intents`. See docs/results.md.
#   tunecli sweep configs/recipes/nlupp-hotels.yaml data=PATH/nlupp-hotels.jsonl --metric micro_f1
model: sentence-transformers/all-MiniLM-L6-v2
method: classify
data:
  train: nlupp-hotels.jsonl
  eval: 0.1
train:
  epochs: 5
  learning_rate: 1e-3
  head_learning_rate: 2e-2
