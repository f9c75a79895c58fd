"""Names, and the life of the segments behind them. There is no server: every process runs this."""
