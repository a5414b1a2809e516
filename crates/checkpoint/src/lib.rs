//! Internal to Dalsegno: safetensors, MLX and GGUF files as named tensors and a config.
