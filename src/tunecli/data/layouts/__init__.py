"""Layouts recognise how a file's rows are laid out, and read them as records."""
