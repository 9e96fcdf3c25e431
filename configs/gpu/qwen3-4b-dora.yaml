# A starting point, untested on a GPU: SFT with DoRA.
model: Qwen/Qwen3-4B-Instruct-2507
method: sft
adapter:
  type: dora
  rank: 16
data:
  train: ../../src/tunecli/samples/tickets.jsonl  # replace with your own
  max_length: 2048
train:
  batch_size: 16
  learning_rate: 2.0e-4
  micro_batch_tokens: auto  # lower this, not batch_size, if memory runs out
