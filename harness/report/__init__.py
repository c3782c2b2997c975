"""Compare runs: a ranking, and its forms as text, CSV, picture, page and TensorBoard's HParams."""
