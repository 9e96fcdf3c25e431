# Restaurant descriptions from the E2E challenge's development set (Novikova et al., 2017; written by its crowd
# workers, CC BY-SA 4.0). Each input has several references. See docs/results.md.
#   tunecli sweep configs/recipes/e2e.yaml data=e2e/train.jsonl train.learning_rate=2e-4,6e-4,2e-3 --metric bleu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: e2e/train.jsonl
  columns: {prompt: mr, completion: ref}
  eval: 0.06
  limit: 320
