"""What every layer uses: errors, checks of arguments, and small helpers for the system and for torch."""
