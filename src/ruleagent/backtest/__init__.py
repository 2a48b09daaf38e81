"""Rolling windows, the gate that changes must pass on them, and the verdict on the latest."""
