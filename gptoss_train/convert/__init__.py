"""Reading and writing the published formats: Hugging Face's, OpenAI's original one and GGUF, plain or in MXFP4."""
