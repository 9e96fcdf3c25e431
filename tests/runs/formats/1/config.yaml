model:
  name: MODEL
  revision: null
  tokenizer: null
  chat_template: null
  add_tokens: []
  trust_remote_code: false
method:
  name: sft
adapter:
  type: lora
  rank: 2
  alpha: 32.0
  dropout: 0.0
  targets:
  - q_proj
  ranks: {}
  rslora: false
  lora_plus: 1.0
  init: random
  full_modules: []
  from: null
data:
  train:
  - PLACE/rows.jsonl
  eval:
  - PLACE/rows.jsonl
  columns: {}
  limit: null
  system: null
  chat: true
  max_length: 1024
  overlong: truncate
  bad_rows: error
train:
  epochs: 1
  max_steps: null
  batch_size: 4
  micro_batch_tokens: 768
  learning_rate: 0.0005
  head_learning_rate: auto
  optimizer:
    name: adamw
  schedule: cosine
  schedule_periods: 3
  schedule_factor: 0.5
  warmup: 0.03
  weight_decay: 0.01
  max_grad_norm: 1.0
  precision: fp32
  loss_scale: dynamic
  activation_checkpointing: false
  fast: true
  shuffle: false
  seed: 42
  device: cpu
  shard: false
  eval_every: null
  save_every: null
callbacks: []
output: PLACE/run
