# Any data set on the Hugging Face Hub: `data=hub data.dataset=allenai/c4 data.name=en data.max_tokens=1e9`.
kind: hub
dataset: null
name: null
split: train
