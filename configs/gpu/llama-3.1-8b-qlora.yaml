# A starting point, untested on a GPU: SFT with QLoRA (LoRA on a 4-bit base).
model: meta-llama/Llama-3.1-8B-Instruct  # gated: accept its licence on the Hub, then `hf auth login`
method: sft
adapter:
  type: qlora
  rank: 16
data:
  train: ../../src/tunecli/samples/tickets.jsonl  # replace with your own
  max_length: 2048
train:
  batch_size: 16
  learning_rate: 2.0e-4
  micro_batch_tokens: auto  # lower this, not batch_size, if memory runs out
