# A byte-level BPE of up to `model.vocab_size` tokens, which is trained on a sample of the main source.
kind: bpe
