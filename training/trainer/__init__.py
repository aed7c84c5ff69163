"""One FSDP rank of the trainer."""
