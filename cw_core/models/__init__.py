"""Model cards, checkpoints, Hugging Face downloads and model loading."""
