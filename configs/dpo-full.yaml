# DPO with every weight trained, on the bundled model-written sample. It runs on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: dpo
adapter: full
data:
  train: ../src/tunecli/samples/ticket-pairs.jsonl
  eval: 0.15
train:
  epochs: 3
