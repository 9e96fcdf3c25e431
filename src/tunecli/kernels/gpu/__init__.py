"""The back end for CUDA and MPS."""
