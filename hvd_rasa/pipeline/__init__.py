"""Pipeline parallelism: consecutive stages of one model on different ranks."""
