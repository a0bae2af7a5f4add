"""A run as Parquet tables: their format, their writer and their reader."""
