# A starting point, untested on a GPU: DPO with LoRA.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
method: dpo
adapter:
  type: lora
  rank: 16
data:
  train: ../../src/tunecli/samples/ticket-pairs.jsonl  # replace with your own
  max_length: 2048
train:
  batch_size: 16
  learning_rate: auto
  micro_batch_tokens: auto  # lower this, not batch_size, if memory runs out
