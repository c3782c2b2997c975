"""What every data source does with its settings."""

from harness.data import Jsonl


def test_defaults_fill_only_the_null_fields_of_a_copy():
    source = Jsonl(max_length=16)
    filled = source.with_defaults({"tokenizer": "name", "max_length": 512, "image_size": 32})
    assert filled == Jsonl(tokenizer="name", max_length=16)
    assert not hasattr(filled, "image_size")
    assert source.tokenizer is None
