"""CPU kernels in C++, built on first use. They do in one sweep over memory what takes torch several."""
