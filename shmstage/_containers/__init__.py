"""The containers: each is the one engine with its own rules."""
