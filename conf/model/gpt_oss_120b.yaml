# The architecture of OpenAI's gpt-oss-120b.
vocab_size: 201088
hidden_size: 2880
intermediate_size: 2880
num_hidden_layers: 36
num_attention_heads: 64
num_key_value_heads: 8
head_dim: 64
num_local_experts: 128
num_experts_per_tok: 4
rope_theta: 150000.0
