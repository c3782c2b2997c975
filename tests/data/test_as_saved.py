"""Data as operating systems, downloads and other people's scripts leave it."""

import gzip
import shutil
import tracemalloc
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
from PIL import Image

from harness.data import Arrays, ImageFolder
from harness.data.images.decoding import decode_image as decoded
from tests.data.test_images import CPU, PIXELS, batches, folder  # noqa: F401
from tests.support import column, result

GREY = np.arange(0, 240, 8, dtype=np.uint8).reshape(6, 5)
ON_WHITE = np.stack([255 - GREY] * 3, -1)
FOLDER = ["data=image_folder", "data.path=images", "trainer.duration=3"]


def strokes(level):
    return Image.merge("LA", [Image.new("L", (5, 6), level), Image.fromarray(GREY)])


def indexed():
    image = Image.fromarray(GREY, "P")
    image.putpalette([0] * 768)
    image.info["transparency"] = bytes(range(256))
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", strokes(0), ON_WHITE),
        ("a.png", strokes(0).convert("RGBA"), ON_WHITE),
        ("a.tif", strokes(0).convert("RGBA"), ON_WHITE),
        ("a.png", indexed(), ON_WHITE),
        ("a.png", strokes(255), 255 - ON_WHITE),  # which white would hide
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257), 255 - ON_WHITE),
        ("a.tif", Image.fromarray(GREY.astype(np.uint16) * 257), 255 - ON_WHITE),
        ("a.pgm", Image.fromarray(GREY.astype(np.int32) * 257), 255 - ON_WHITE),
        ("a.tif", Image.fromarray(GREY.astype(np.float32) / 255), 255 - ON_WHITE),
        ("a.tif", Image.fromarray(ON_WHITE).convert("CMYK"), ON_WHITE),
        ("a.png", Image.fromarray(GREY > 99), (ON_WHITE < 156) * 255),
    ],
    ids=range(11),
)
def test_every_mode_is_read_as_a_viewer_shows_it(name, image, expected):
    image.save(name)
    assert decoded(name, None).tolist() == expected.tolist()


def test_a_colour_that_is_marked_transparent_becomes_white():
    Image.fromarray(GREY).save("a.png", transparency=8)
    assert decoded("a.png", None)[0, :3, 0].tolist() == [0, 255, 16]


def touch(*names):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).write_text("junk")


def copied(*names):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("images/train/a/00.png", Path("images", name))


def wrapped():
    Path("images").rename("inner")
    touch("__MACOSX/inner/._train", "README")
    Path("inner").rename("images/inner")


def renamed(**names):
    for old, new in names.items():
        Path("images", old).rename(Path("images", new))


def respelt():
    Path("images/train/b").rename(f"images/train/{normalize('NFD', 'bé')}")
    Path("images/Test/b").rename(f"images/Test/{normalize('NFC', 'bé')}")
    Path("images/Test/a").rename("images/Test/A")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda: touch("train/a/00.xmp", "train/b/LICENSE"), "passing over what is not an image"),
        (lambda: touch("train/a/00.png:Zone.Identifier", "Test/a/Icon\r"), "passing over"),
        (lambda: copied("train/a/@eaDir/00.png/small.png", "train/$RECYCLE.BIN/0.png"), ""),
        (lambda: copied("val/1.png"), "val has no images in folders named for the classes"),
        (lambda: copied("val/unknown/1.png"), "is passed over"),
        (lambda: Path("images/val/a").mkdir(parents=True), "is passed over"),
        (lambda: Path("images/Test/c").mkdir(), ""),
        (lambda: copied("testing/a/1.png"), "testing/ is not used"),
        (lambda: renamed(train="Training", Test="testing"), ""),
        (lambda: Path("images/train/a/00.png").rename("images/train/a/00"), ""),
        (wrapped, ""),
        (respelt, ""),
    ],
    ids=range(12),
)
def test_an_untidy_folder_gives_the_clean_ones_result(train, folder, change, said):  # noqa: F811
    train("clean", *FOLDER)
    change()
    train("untidy", *FOLDER)
    assert train.said.err.count("warning") == bool(said) and said in train.said.err
    assert column("untidy", "loss") == column("clean", "loss")
    assert result("untidy")["metrics"] == result("clean")["metrics"]


def test_an_unlabelled_test_folder_leaves_a_held_out_share_to_validate_on(folder):  # noqa: F811
    shutil.rmtree("images/Test")
    copied("test/1.png")
    assert ImageFolder(path=folder, val_fraction=0.25).load(0, CPU).sizes == {"train": 9, "val": 3}


def test_one_class_gets_a_warning(train, folder):  # noqa: F811
    for part in ("train", "Test"):
        shutil.rmtree(folder / part / "b")
    train("run", *FOLDER)
    assert "every training example is of one class" in train.said.err


LABELS = np.arange(12) % 3
CLEAN = {f"{a}_{p}": v for a, v in (("x", PIXELS), ("y", LABELS)) for p in ("train", "val", "test")}


def changed(axis, change):
    return {name: change(v) if name[0] == axis else v for name, v in CLEAN.items()}


@pytest.mark.parametrize(
    "stored",
    [
        {name.replace("val", "valid"): v for name, v in CLEAN.items()},
        {n[2:] + ("_images" if n[0] == "x" else "_labels"): v for n, v in CLEAN.items()},
        {name[2:] + name[0].upper(): v for name, v in CLEAN.items()},
        CLEAN | {"meta": np.array([{}])},
        changed("x", lambda x: x / 255),
        changed("x", lambda x: (x / 255).astype("float16")),
        changed("x", lambda x: x.astype("float32")),
        changed("x", lambda x: x.astype("int64").transpose(0, 3, 1, 2)),
        changed("y", lambda y: y.astype("float32")),
    ],
    ids=range(9),
)
def test_arrays_under_other_names_and_types_give_the_clean_files_result(train, stored):
    for name, arrays in (("clean", CLEAN), ("theirs", stored)):
        np.savez(name, **arrays)
        train(name, "data=arrays", f"data.path={name}.npz", "data.flip=true", "trainer.duration=3")
    assert column("theirs", "loss") == column("clean", "loss")
    for key in ("metrics", "test", "validated_on"):
        assert result("theirs")[key] == result("clean")[key]


def test_normalised_images_reach_the_model_as_they_are_and_whole_floats_can_be_regressed(train):
    np.savez("a", **changed("x", lambda x: x / 99 - 1) | {n: LABELS / 1 for n in CLEAN if "y" in n})
    x, _ = batches(Arrays(path="a.npz", limit=1).load(0, CPU), 1)[0]
    assert any(np.allclose(x[0].permute(1, 2, 0), own / 99 - 1, atol=1e-6) for own in PIXELS)
    run = train("run", "data=arrays", "data.path=a.npz", "task=regression")
    assert "val_absolute_error" in result(run)["metrics"]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("val_fraction", [0, 0.2])
def test_loading_holds_one_copy(dtype, val_fraction):
    x = np.ones((2**17 if dtype == "uint8" else 2**14, 32, 32), dtype)
    y = np.arange(len(x)) % 2
    np.savez("a", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    scale = {"mean": 0.5, "std": 0.5} if dtype == "uint8" else {}
    tracemalloc.start()
    Arrays(path="a.npz", val_fraction=val_fraction, **scale).load(0, torch.device("cpu"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / x.nbytes < 1.3


TEXT = "Ça va très bien. " * 30


@pytest.mark.parametrize(
    ("content", "is_text"),
    [
        (TEXT.encode(), True),
        (gzip.compress(PIXELS.tobytes()), False),
        (TEXT.encode("utf-16"), False),
        (TEXT.encode("cp1252"), False),
        (np.arange(100, dtype=np.uint16).tobytes(), False),
    ],
    ids=range(5),
)
def test_bytes_that_are_not_text_get_a_warning(cli, content, is_text):
    Path("a").write_bytes(content)
    said = cli("data=text", "data.path=a", "data.context=4", "model.width=8", "trainer.duration=1")
    assert ("is not UTF-8 text" not in said.err) == is_text


@pytest.mark.parametrize(
    ("names", "status"),
    [(["not_valid", "valid"], 0), (["test_no", "test_yes"], 0), (["test_jpg", "train_jpg"], 2)],
)
def test_classes_may_be_named_like_sets_unless_they_could_be_the_sets(cli, folder, names, status):  # noqa: F811
    for name in names:
        shutil.copytree("images/train/a", f"flat/{name}")
    own = ["data.path=flat", "data.val_fraction=0.2", "trainer.duration=1", "hydra.run.dir=run"]
    cli("data=image_folder", "model=mlp", *own, status=status)
    assert status or result("run")["data"]["classes"] == names


def test_spare_arrays_with_no_targets_are_not_ambiguous():
    x, y = np.zeros((4, 2), "f"), np.arange(4)
    np.savez("a", x_train=x, y_train=y, x_test=x, y_test=y, val_data=x, val_features=x)
    assert Arrays(path="a.npz").load(0, CPU).info.validated_on == "test"


def test_a_streamed_folders_training_set_is_told_by_its_bytes(folder):  # noqa: F811
    def checksum():
        return ImageFolder(path="images", memory_gb=0).load(0, CPU).info.training_checksum

    before, first = checksum(), Path("images/train/a/00.png")
    first.write_bytes(first.read_bytes()[:-1] + b"!")
    assert checksum() != before
