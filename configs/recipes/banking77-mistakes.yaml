# DPO or ORPO on the wrong answers that banking77-short gives to Banking77 (PolyAI, CC BY 4.0). See docs/results.md.
#   tunecli train configs/recipes/banking77-mistakes.yaml data=mistakes.jsonl method=orpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: dpo
adapter:
  from: runs/banking77-short
data:
  train: mistakes.jsonl
  eval: 0.25
