"""A loader's workers: sending them tasks, receiving their batches, and recovering from their failures."""
