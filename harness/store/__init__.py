"""What a run stores: its folder, tables and checkpoints. Only `checkpoint` imports torch."""
