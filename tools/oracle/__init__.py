"""Runs GGUF files of both model families in Hugging Face transformers, and writes such files.

Nothing here shares code with the engine, so the two cannot share a mistake.
"""
