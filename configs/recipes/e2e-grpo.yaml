# Continues the best run of e2e.yaml with a reward for stating the input's facts, on the E2E challenge's development set
# (Novikova et al., 2017; CC BY-SA 4.0). See docs/results.md.
#   tunecli train configs/recipes/e2e-grpo.yaml data=e2e/train.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
method:
  name: grpo
  rewards: ["recipe_rewards:facts_stated", token_f1]
  max_new_tokens: 64
adapter:
  from: runs/e2e-sweep/trial-2
data:
  train: e2e/train.jsonl
  columns: {prompt: mr, completion: ref}
  eval: none
train:
  max_steps: 20
  batch_size: 4
  learning_rate: 2e-4
