# A model of 1.5M parameters, which trains on two CPU cores in minutes.
vocab_size: 2048
hidden_size: 128
intermediate_size: 128
num_hidden_layers: 4
num_attention_heads: 4
num_key_value_heads: 2
head_dim: 32
num_local_experts: 4
num_experts_per_tok: 2
rope_theta: 10000.0
initializer_range: 0.04
