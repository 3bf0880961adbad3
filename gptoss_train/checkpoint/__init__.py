"""The checkpoint format: a folder with one safetensors file for each rank, the tokenizer, and a manifest."""
