"""Plans and runs training. `run` is the entry point, `loop` the loop, and `step` one optimizer step."""
