# SFT with QLoRA (LoRA on a 4-bit base), on the bundled model-written sample. It runs on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: sft
adapter: qlora
data:
  train: ../src/tunecli/samples/tickets.jsonl
  eval: 0.15
train:
  epochs: 3
