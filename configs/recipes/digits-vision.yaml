# Questions about scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0). See docs/results.md.
#   scripts/recipe-data digits digits && scripts/recipe-data questions digits
#   tunecli train configs/recipes/digits-vision.yaml data.train=digits/train.jsonl
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  max_image_size: 512  # one tile; at its own size, the model cuts even a small picture into 17
data:
  train: digits/train.jsonl
  eval: none
  limit: 96
train:
  epochs: 3
