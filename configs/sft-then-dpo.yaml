# DPO on top of an SFT adapter. Train configs/sft-lora.yaml first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: dpo
adapter:
  from: runs/sft-lora  # the type, rank, alpha and targets come with it
data:
  train: ../src/tunecli/samples/ticket-pairs.jsonl
  eval: 0.15
