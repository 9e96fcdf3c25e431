"""Encoders turn records into token sequences, and mark the tokens to train."""
