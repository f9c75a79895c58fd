"""Which samples come when, and where a run stands. Nothing here starts a process or imports torch."""
