"""Rules as one SQL query, for local use, Spark and warehouses alike."""
