"""Fine-tuning of language models, on mlx-lm's model, data and loss code."""
