# FineWeb-Edu's 100-billion-token sample of educational web pages (Hugging Face, ODC-By).
# A run tokenizes a random sample of the size that it needs, for which it reads at least 16 shards.
# For another subset, set `data.name` to `sample-10BT`, `sample-350BT` or `default`.
# For a quick trial, set `data.max_tokens=1e8`.
kind: hub
dataset: HuggingFaceFW/fineweb-edu
name: sample-100BT
split: train
val_fraction: 0.001
sources:
  # These are whole books, as in data=pg19. They are downloaded only if a stage's mixture names `books`.
  books:
    kind: hub
    dataset: emozilla/pg19
    split: train
    val_split: validation
