# Banking77 (PolyAI, CC BY 4.0) on a short budget, to compare adapters and to leave mistakes for DPO and ORPO.
# See docs/results.md.
#   tunecli train configs/recipes/banking77-short.yaml data=PATH/train.csv adapter=qlora
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: banking77/train.csv
  columns: {prompt: text, completion: category}
  eval: 0.03
  limit: 1000
train:
  batch_size: 16
  learning_rate: 1e-3
