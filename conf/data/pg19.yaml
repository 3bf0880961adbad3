# Long documents from DeepMind's PG-19, in a Parquet copy. It has about 28,000 Project Gutenberg books from before 1919.
kind: hub
dataset: emozilla/pg19
split: train
val_split: validation
