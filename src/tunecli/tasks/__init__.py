"""Each task is a folder here. `registry` lists them, and `base` says what one provides."""
