"""Pipeline parallelism: a `ModelRunner` for each stage, and what travels between them."""
