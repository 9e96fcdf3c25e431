# A starting point, untested on a GPU: ORPO with QLoRA (LoRA on a 4-bit base).
model: mistralai/Mistral-7B-Instruct-v0.3
method: orpo
adapter:
  type: qlora
  rank: 16
data:
  train: ../../src/tunecli/samples/ticket-pairs.jsonl  # replace with your own
  max_length: 2048
train:
  batch_size: 16
  learning_rate: auto
  micro_batch_tokens: auto  # lower this, not batch_size, if memory runs out
