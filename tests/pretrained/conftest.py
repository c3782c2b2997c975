"""Tiny published models and data for them, written to the test's working directory."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture
def photos():
    """Write `photos/` and `more/`, with three classes of unequal size, and return overrides."""
    rng = np.random.default_rng(0)
    class_sizes = {
        "photos": {"cat": 12, "dog": 6, "train": 3},
        "more": {"cat": 4, "dog": 5, "train": 3},
    }
    for root, sizes in class_sizes.items():
        # Each class is a little brighter in one channel.
        for channel, (name, size) in enumerate(sizes.items()):
            Path(root, name).mkdir(parents=True)
            for index in range(size):
                pixels = rng.integers(200, size=(20, 20, 3), dtype=np.uint8)
                pixels[..., channel] += 20
                Image.fromarray(pixels).save(f"{root}/{name}/{index}.png")
    return [
        "data=image_folder",
        "data.path=photos",
        "data.val_path=more",
        "data.batch_size=7",
        "trainer.duration=6",
        "optimizer.lr=0.002",
    ]


@pytest.fixture
def published():
    """Write `vit/` as timm publishes a model, and return that tiny vision transformer."""
    import timm
    from safetensors.torch import save_file

    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 2, "num_heads": 1}
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    pretrained_cfg = {
        "input_size": [3, 32, 32],
        "fixed_input_size": True,
        "mean": [0.1, 0.2, 0.3],
        "std": [0.5] * 3,
        "num_classes": 1000,
        "classifier": "head",
        "first_conv": "patch_embed.proj",
    }
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": sizes,
        "pretrained_cfg": pretrained_cfg,
    }
    Path("vit").mkdir()
    Path("vit/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), "vit/model.safetensors")
    return model


def write_rows(path, numbers):
    """Write a prompt and a completion for each number, of several lengths."""
    lines = []
    for number in numbers:
        prompt = f"{number} is " + "." * (number % 3)
        completion = "é" + "ab" * (number % 5)
        lines.append(json.dumps({"prompt": prompt, "completion": completion}) + "\n")
    Path(path).write_text("".join(lines))


@pytest.fixture
def tiny_gpt():
    """Write `gpt/` with a tokenizer of bytes, `rows.jsonl` and `val.jsonl`. Return overrides."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=384,
        n_positions=24,
        n_embd=32,
        n_layer=2,
        n_head=1,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    transformers.ByT5Tokenizer().save_pretrained("gpt")
    write_rows("rows.jsonl", range(12))
    write_rows("val.jsonl", range(12, 17))
    return [
        "data=jsonl",
        "data.path=rows.jsonl",
        "data.val_path=val.jsonl",
        "model.name=gpt",
        "data.batch_size=4",
        "trainer.duration=6",
        "optimizer.lr=0.01",
    ]


TINY_DECODER = {
    "vocab_size": 384,
    "max_position_embeddings": 24,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
"""The config of a tiny Llama, or of one of its relatives."""


@pytest.fixture
def tiny_llama(tiny_gpt):
    """As `tiny_gpt`, with the model in `llama/`."""
    import transformers

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_DECODER)).save_pretrained("llama")
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained("llama")
    return [override.replace("=gpt", "=llama") for override in tiny_gpt]


@pytest.fixture
def tiny_classifier(tiny_gpt):
    """A function that returns the overrides that train `gpt/` to tell some named classes apart."""

    def overrides(classes):
        rows = (
            f"{{_target_:tests.pretrained.user_code.LabelledTokens,classes:[{','.join(classes)}]}}"
        )
        return [
            "data=dataset",
            f"data.train={rows}",
            f"data.val={rows}",
            "model=huggingface",
            "model.name=gpt",
            "model.head=classification",
            "+model.pad_token_id=0",
            "trainer.duration=3",
        ]

    return overrides
