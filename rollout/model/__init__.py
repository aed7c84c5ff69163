"""A Hugging Face model as the trainer and the builtin engine run it: loading, prefix trees, attention, products."""
