"""The backtest: its windows, the gate that a change must pass on validation, and the verdict on test."""
