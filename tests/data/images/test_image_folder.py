"""Folders of images, also as operating systems, archives and other people's scripts leave them."""

import shutil
from pathlib import Path
from unicodedata import normalize

import pytest
import torch
from PIL import Image

from harness.data import ImageFolder
from tests.data.feeds import CPU, PIXELS, assert_same_batches, first_train_batch, train_batches
from tests.support import assert_same_run, result

ROOT = Path("images")
OVERRIDES = ["data=image_folder", "data.path=images"]


def new_file(name):
    """Return the path of a file under `ROOT`, whose folder is made if need be."""
    path = ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@pytest.fixture(autouse=True)
def _images():
    """Write six images of each of the classes `a` and `b`, to both `train/` and `Test/`."""
    for part, images in {"train": PIXELS, "Test": PIXELS[:, ::-1]}.items():
        for index, image in enumerate(images):
            class_name = "ab"[index % 2]
            Image.fromarray(image).save(new_file(f"{part}/{class_name}/{index:02}.png"))


@pytest.fixture
def opened_files(monkeypatch):
    """A list that gets the name of each file that Pillow opens."""
    files = []
    real_open = Image.open

    def recording_open(file):
        files.append(file)
        return real_open(file)

    monkeypatch.setattr(Image, "open", recording_open)
    return files


def load(val_fraction=0, **settings):
    return ImageFolder(path=ROOT, val_fraction=val_fraction, **settings).load(0, CPU)


def add_junk(*names):
    for name in names:
        new_file(name).write_text("junk")


def add_images(*names):
    for name in names:
        shutil.copy(ROOT / "train/a/00.png", new_file(name))


def rename(old, new):
    (ROOT / old).rename(ROOT / new)


def wrap_as_an_archive_does():
    ROOT.rename("inner")
    add_junk("__MACOSX/inner/._train", "README")
    Path("inner").rename(ROOT / "inner")


def use_long_part_names():
    rename("train", "Training")
    rename("Test", "testing")


def spell_classes_differently_in_each_part():
    rename("train/b", f"train/{normalize('NFD', 'bé')}")
    rename("Test/b", f"Test/{normalize('NFC', 'bé')}")
    rename("Test/a", "Test/A")


def test_a_folder_as_people_have_it():
    grey = Image.new("L", (5, 6), 51)
    for name, mode in {"1.JPG": "L", "2.PNG": "RGBA", "3.gif": "P", "more/4.bmp": "RGB"}.items():
        grey.convert(mode).save(new_file(f"train/c/{name}"))
    add_junk(".DS_Store", "train/.DS_Store", "train/a/._00.png", "train/a/Thumbs.db")
    add_junk("train/__MACOSX/a/x.png")
    feed = load(mean=0, std=1)
    images, labels = first_train_batch(feed)
    assert feed.info.classes == ("a", "b", "c")
    assert labels.bincount().tolist() == [6, 6, 4]
    torch.testing.assert_close(images[labels == 2], torch.full((4, 3, 6, 5), 51 / 255))


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda: add_junk("train/a/00.xmp", "train/b/LICENSE"), "over what is not an image"),
        (lambda: add_junk("train/a/00.png:Zone.Identifier", "Test/a/Icon\r"), "passing over"),
        (lambda: add_images("train/a/@eaDir/00.png/small.png", "train/$RECYCLE.BIN/0.png"), None),
        (lambda: add_images("val/1.png"), "val has no images in folders named for the classes"),
        (lambda: add_images("val/unknown/1.png"), "is passed over"),
        (lambda: (ROOT / "val/a").mkdir(parents=True), "is passed over"),
        (lambda: (ROOT / "Test/c").mkdir(), None),
        (lambda: add_images("testing/a/1.png"), "testing/ is not used"),
        (use_long_part_names, None),
        (lambda: rename("train/a/00.png", "train/a/00"), None),
        (wrap_as_an_archive_does, None),
        (spell_classes_differently_in_each_part, None),
    ],
    ids=range(12),
)
def test_an_untidy_folder_gives_the_clean_ones_batches(caplog, change, warning):
    clean = load()
    change()
    assert_same_batches(load(), clean)
    if warning is None:
        assert not caplog.messages
    else:
        (message,) = caplog.messages
        assert warning in message


def test_a_run_warns_once_of_a_file_that_is_passed_over(train):
    add_junk("train/b/LICENSE")
    train("run", *OVERRIDES, "trainer.duration=3")
    assert train.said.err.count("warning") == 1
    assert "passing over what is not an image" in train.said.err


def test_an_unlabelled_test_folder_leaves_a_held_out_share_to_validate_on():
    shutil.rmtree(ROOT / "Test")
    add_images("test/1.png")
    assert load(val_fraction=0.25).sizes == {"train": 9, "val": 3}


def test_one_class_gets_a_warning(train):
    for part in ("train", "Test"):
        shutil.rmtree(ROOT / part / "b")
    train("run", *OVERRIDES, "trainer.duration=3")
    assert "every training example is of one class" in train.said.err


@pytest.mark.parametrize(
    ("names", "status"),
    [(["not_valid", "valid"], 0), (["test_no", "test_yes"], 0), (["test_jpg", "train_jpg"], 2)],
)
def test_classes_may_be_named_like_sets_unless_they_could_be_the_sets(cli, names, status):
    for name in names:
        shutil.copytree(ROOT / "train/a", f"flat/{name}")
    data = ["data=image_folder", "data.path=flat", "data.val_fraction=0.2"]
    cli(*data, "model=mlp", "trainer.duration=1", "hydra.run.dir=run", status=status)
    if status == 0:
        assert result("run")["data"]["classes"] == names


SIZES_DIFFER = "data.image_size: set it, since sizes differ"


@pytest.mark.parametrize(
    ("name", "image", "message", "memory_gb"),
    [
        ("train/b/bad.png", None, "bad.png can't be read", 4),
        ("train/b/big.png", Image.new("RGB", (9, 9)), SIZES_DIFFER, 4),
        ("train/b/deep.tif", Image.new("F", (5, 6), 900), "nothing says which is white", 4),
        ("Test/c/0.png", Image.new("RGB", (5, 6)), "c: the class has no training images", 4),
        ("train/loose.png", Image.new("RGB", (5, 6)), "loose.png has no class", 4),
        # In a streamed folder, it is a worker that finds the fault.
        ("train/b/bad.png", None, "bad.png can't be read", 0),
        ("train/b/big.png", Image.new("RGB", (9, 9)), SIZES_DIFFER, 0),
    ],
)
def test_a_faulty_folder_is_refused_by_name(train, name, image, message, memory_gb):
    if image is None:
        add_junk(name)
    else:
        image.save(new_file(name))
    settings = [f"data.memory_gb={memory_gb}", "data.mean=0.5", "data.std=0.5"]
    train("run", *OVERRIDES, *settings, status=2)
    assert message in train.said.err
    assert "Traceback" not in train.said.err


def test_mixed_sizes_are_fitted_to_image_size():
    Image.new("RGB", (40, 9)).save(ROOT / "train/a/wide.png")
    images, _ = first_train_batch(load(image_size=4))
    assert images.shape == (13, 3, 4, 4)


def test_streaming_through_workers_equals_the_tuned_path_across_a_resume(cli, train):
    overrides = [*OVERRIDES, "data.crop_pad=2", "data.flip=true", "trainer.duration=8"]
    train("streamed", *overrides, "data.memory_gb=0", "trainer.stop_at=4")
    cli("resume", "streamed", "data.workers=1")
    train("resident", *overrides)
    checksums = ["inputs", "data"]  # each has its kind of checksum
    assert_same_run("streamed", "resident", ignoring=checksums)


def test_a_resume_does_not_read_the_epochs_earlier_images(opened_files):
    feed = load(memory_gb=0, workers=0, batch_size=2)
    opened_files.clear()
    train_batches(feed, 1, start=5)
    assert len(opened_files) == 2


def test_a_sweep_decodes_once(cli, opened_files):
    cli("-m", "seed=0,1,2", "model=mlp", *OVERRIDES, "trainer.duration=1")
    assert len(opened_files) == 24 + 3  # each job opens one image for its size


def test_a_streamed_folders_training_set_is_told_by_its_bytes():
    before = load(memory_gb=0).info.training_checksum
    image = ROOT / "train/a/00.png"
    image.write_bytes(image.read_bytes()[:-1] + b"!")
    assert load(memory_gb=0).info.training_checksum != before
