"""Sources for language models: a text file as bytes, shards of token ids, and rows of JSON."""
