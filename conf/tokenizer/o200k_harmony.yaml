# The tokenizer of gpt-oss. It fits `model.vocab_size=201088`.
kind: hf
name: openai/gpt-oss-20b
separator: <|endoftext|>
