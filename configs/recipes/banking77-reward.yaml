# A reward model that tells the right Banking77 label (PolyAI, CC BY 4.0) from banking77-short's wrong answer, on that
# run's merged weights. See docs/results.md.
#   tunecli train configs/recipes/banking77-reward.yaml data=mistakes.jsonl
model: runs/banking77-short-merged
method: reward
data:
  train: mistakes.jsonl
  eval: none
train:
  epochs: 1
