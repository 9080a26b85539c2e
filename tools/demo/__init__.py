"""The demo model: what it knows, the dialogues that teach it, and its training."""
