"""Reading and writing the published formats: Hugging Face's, OpenAI's original and GGUF, with or without MXFP4."""
