"""`init` looks at the data and the machine, and writes a config that suits them."""
