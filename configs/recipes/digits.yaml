# scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0). See docs/results.md.
#   scripts/recipe-data digits digits
#   tunecli train configs/recipes/digits.yaml data=digits
model: facebook/dinov2-small
method:
  name: classify-image
  image_size: 56  # the pictures have 8 pixels a side, so the model's own 224 would only cost time
data: digits
train:
  epochs: 3
  batch_size: 16
