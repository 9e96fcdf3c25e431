# ORPO with LoRA, on the bundled model-written sample. It runs on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: orpo
adapter: lora
data:
  train: ../src/tunecli/samples/ticket-pairs.jsonl
  eval: 0.15
train:
  epochs: 3
