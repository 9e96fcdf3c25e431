"""Fast twins of transformers and peft code. They attach to one model instance and import nothing of tunecli's."""
