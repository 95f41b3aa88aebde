"""The tensors of one forward pass, safe under CUDA graphs."""
