"""Training, tuning and LossEraser."""
