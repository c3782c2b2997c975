import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture
def photos():
    """Three classes of unequal size, in plain class folders."""
    rng = np.random.default_rng(0)
    for root, sizes in (("photos", (12, 6, 3)), ("more", (4, 5, 3))):
        for channel, (name, size) in enumerate(zip(("cat", "dog", "train"), sizes, strict=True)):
            Path(root, name).mkdir(parents=True)
            for i in range(size):
                pixels = rng.integers(200, size=(20, 20, 3), dtype=np.uint8)
                pixels[..., channel] += 20
                Image.fromarray(pixels).save(f"{root}/{name}/{i}.png")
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
    """A folder as timm publishes one, of a tiny vision transformer with 1,000 classes."""
    import timm
    from safetensors.torch import save_file

    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 2, "num_heads": 1}
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    own = {
        "input_size": [3, 32, 32],
        "fixed_input_size": True,
        "mean": [0.1, 0.2, 0.3],
        "std": [0.5] * 3,
        "num_classes": 1000,
        "classifier": "head",
        "first_conv": "patch_embed.proj",
    }
    Path("vit").mkdir()
    Path("vit/config.json").write_text(
        json.dumps(
            {"architecture": "vit_tiny_patch16_224", "model_args": sizes, "pretrained_cfg": own}
        )
    )
    save_file(model.state_dict(), "vit/model.safetensors")
    return model


@pytest.fixture
def tiny_gpt():
    """A folder `gpt` with a model and a tokenizer of bytes, and `rows.jsonl` and `val.jsonl`."""
    import transformers

    torch.manual_seed(0)
    calm = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
    }
    config = transformers.GPT2Config(
        vocab_size=384, n_positions=24, n_embd=32, n_layer=2, n_head=1, **calm
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    transformers.ByT5Tokenizer().save_pretrained("gpt")
    for name, numbers in (("rows", range(12)), ("val", range(12, 17))):
        rows = (
            {"prompt": f"{n} is " + "." * (n % 3), "completion": "é" + "ab" * (n % 5)}
            for n in numbers
        )
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        "data=jsonl",
        "data.path=rows.jsonl",
        "data.val_path=val.jsonl",
        "model.name=gpt",
        "data.batch_size=4",
        "trainer.duration=6",
        "optimizer.lr=0.01",
    ]
