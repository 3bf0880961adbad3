# A model of 502M parameters, after GPT-OSS-Lite. It departs from gpt-oss in ways that other tools' formats cannot
# express, so it cannot be exported.
vocab_size: 128000
hidden_size: 768
intermediate_size: 1536
num_hidden_layers: 12
num_attention_heads: 8
num_key_value_heads: 4
head_dim: 96
num_local_experts: 8
num_experts_per_tok: 2
rope_theta: 100000.0

# These are the departures from gpt-oss.
tie_word_embeddings: true
attention_bias: false
mlp_bias: false
num_shared_experts: 1
swiglu_alpha: 1.0
swiglu_limit: null
swiglu_offset: 0.0
sink_range: [-10.0, 15.0]
unrotated_fraction: 0.25
