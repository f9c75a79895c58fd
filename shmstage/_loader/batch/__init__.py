"""Loading one batch: fetching its samples, collating them, and writing the result to shared memory."""
