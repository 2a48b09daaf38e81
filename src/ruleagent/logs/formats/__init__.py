"""Files and frames to Arrow, and back. No column has a meaning yet."""
