"""A linear layer's matrix, for latent attention."""
