"""The device emulator, and the infeed and outfeed ops."""
