# Continues banking77-short with a reward for the right label, on Banking77 (PolyAI, CC BY 4.0). See docs/results.md.
#   tunecli train configs/recipes/banking77-grpo.yaml data=PATH/train.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
method:
  name: grpo
  rewards: [exact_match, {name: "recipe_rewards:is_label", run: runs/banking77-short, weight: 0.2}]
  generations: 12
  scale_rewards: false
  max_new_tokens: 16
adapter:
  from: runs/banking77-short
data:
  train: banking77/train.csv
  columns: {prompt: text, completion: category}
  eval: 0.03
train:
  max_steps: 40
  batch_size: 12
  learning_rate: 2e-4
