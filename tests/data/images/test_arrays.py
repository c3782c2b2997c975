"""Data from .npz files, and the augmentation and splits that all image sources share."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as reference

import harness
from harness import InputError
from harness.data import Arrays, Digits
from harness.store.schema import DataInfo
from tests.data.feeds import (
    CPU,
    PIXELS,
    assert_same_batches,
    eval_batches,
    first_train_batch,
    only_eval_batch,
    train_batches,
)
from tests.support import column, result


def save_arrays(**changes):
    """Write data.npz, in which each image is a class of its own. None leaves an array out."""
    arrays = {
        "x_train": PIXELS,
        "y_train": np.arange(12),
        "x_test": PIXELS[:5],
        "y_test": np.arange(5),
        **changes,
    }
    np.savez("data.npz", **{name: array for name, array in arrays.items() if array is not None})
    return "data.npz"


def load(path, val_fraction=0, **settings):
    return Arrays(path=path, val_fraction=val_fraction, **settings).load(0, CPU)


def torchvision_augmentations(image, mean, std):
    """Return every crop and flip of `image` after a padding of 1, by (top, left, flip)."""
    padded = reference.pad(Image.fromarray(image), [1])
    augmentations = {}
    for top, left, flip in np.ndindex(3, 3, 2):
        crop = reference.crop(padded, top, left, 6, 5)
        tensor = reference.to_tensor(reference.hflip(crop) if flip else crop)
        augmentations[top, left, flip] = reference.normalize(tensor, mean, std)
    return augmentations


def test_augmentation_is_torchvisions_pad_crop_flip_and_normalise():
    mean = [0.4, 0.5, 0.6]
    std = [0.2, 0.3, 0.4]
    feed = load(save_arrays(), crop_pad=1, flip=True, mean=mean, std=std)
    expected = [torchvision_augmentations(image, mean, std) for image in PIXELS]

    draws = set()
    for images, labels in train_batches(feed, 12):
        assert images.is_contiguous(memory_format=torch.channels_last)
        for image, label in zip(images, labels.tolist(), strict=True):
            options = expected[label]
            (draw,) = [key for key in options if torch.allclose(image, options[key], atol=1e-5)]
            draws.add(draw)
    assert len(draws) == 3 * 3 * 2

    val_images, _ = only_eval_batch(feed)
    centred_and_unflipped = expected[2][1, 1, 0]
    torch.testing.assert_close(val_images[2], centred_and_unflipped)


def test_an_epoch_shows_each_example_once_in_a_new_order():
    batches = train_batches(load(save_arrays(), batch_size=5), 6)
    labels = [targets for _, targets in batches]
    assert [len(batch) for batch in labels] == [5, 5, 2] * 2
    first_epoch = torch.cat(labels[:3]).tolist()
    second_epoch = torch.cat(labels[3:]).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(12))
    assert first_epoch != second_epoch


def test_held_out_examples_are_never_trained_on():
    feed = load(save_arrays(), val_fraction=0.25)
    _, held_out = only_eval_batch(feed)
    _, trained_on = first_train_batch(feed)
    assert len(held_out) == 3
    assert sorted(held_out.tolist() + trained_on.tolist()) == list(range(12))


def test_unset_statistics_are_measured():
    info = load(save_arrays()).info
    assert info.mean == pytest.approx(PIXELS.mean((0, 1, 2)) / 255, abs=1e-4)
    assert info.std == pytest.approx(PIXELS.std((0, 1, 2)) / 255, abs=1e-4)


def test_the_digits_are_all_there():
    feed = Digits(batch_size=2000, val_fraction=0).load(0, CPU)
    _, train_labels = first_train_batch(feed)
    _, test_labels = only_eval_batch(feed)
    assert len(train_labels) == Digits().stored_size()
    assert len(test_labels) == 360
    counts = torch.cat([train_labels, test_labels]).bincount().tolist()
    assert counts == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_column_labels_and_images_without_channels_work():
    path = save_arrays(
        x_train=None,
        X_train=PIXELS[..., 0],
        x_test=PIXELS[:5, ..., 0],
        y_train=np.arange(12)[:, None],
    )
    feed = load(path)
    images, labels = first_train_batch(feed)
    assert (images.shape, labels.shape, feed.info.num_classes) == ((12, 1, 6, 5), (12,), 12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None}, "has no y_train"),
        ({"y_test": np.arange(4)}, "x_test has 5 rows and y_test has 4"),
        ({"x_train": PIXELS[None].repeat(12, 0)}, "images must be"),
        (
            {"x_valid": PIXELS, "val_images": PIXELS, "y_val": np.arange(12)},
            "x_valid, val_images could each be x_val",
        ),
        ({"x_train": PIXELS.transpose(0, 3, 1, 2)}, "channels first"),
        ({"x_test": PIXELS[:5, 1:]}, "x_test differs"),
        ({"y_train": np.eye(12, dtype=int)}, "one-hot"),
        ({"y_train": np.arange(12) - 1}, "count from 0"),
        ({"y_train": np.array(["a"] * 12)}, "must hold numbers"),
        ({"y_train": np.array([{}] * 12)}, "Object arrays"),
        ({"x_train": np.full((12, 2), np.nan)}, "NaN"),
    ],
)
def test_faulty_arrays_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        load(save_arrays(**changes))


def test_spare_arrays_with_no_targets_are_not_ambiguous():
    path = save_arrays(val_data=PIXELS, val_features=PIXELS)
    assert load(path).info.validated_on == "test"


LABELS = np.arange(12) % 3


def three_parts(x=PIXELS, y=LABELS, x_name="x_{}", y_name="y_{}", val="val"):
    """Return the arrays of a file whose three parts all hold `x` and `y`."""
    arrays = {}
    for part in ("train", val, "test"):
        arrays[x_name.format(part)] = x
        arrays[y_name.format(part)] = y
    return arrays


AS_PEOPLE_SAVE_THEM = {
    "x_valid": three_parts(val="valid"),
    "train_images": three_parts(x_name="{}_images", y_name="{}_labels"),
    "trainX": three_parts(x_name="{}X", y_name="{}Y"),
    "a spare array of objects": three_parts() | {"meta": np.array([{}])},
    "divided by 255": three_parts(x=PIXELS / 255),
    "float16": three_parts(x=(PIXELS / 255).astype("float16")),
    "float32": three_parts(x=PIXELS.astype("float32")),
    "int64 with channels first": three_parts(x=PIXELS.astype("int64").transpose(0, 3, 1, 2)),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_THEM)
def test_arrays_under_other_names_and_types_give_the_clean_files_batches(form):
    np.savez("clean.npz", **three_parts())
    np.savez("other.npz", **AS_PEOPLE_SAVE_THEM[form])
    assert_same_batches(load("other.npz", flip=True), load("clean.npz", flip=True))


def test_whole_float_targets_are_classes_to_a_task_that_classifies(train):
    np.savez("integers.npz", **three_parts())
    np.savez("floats.npz", **three_parts(y=LABELS.astype("float32")))
    for name in ("integers", "floats"):
        train(name, "data=arrays", f"data.path={name}.npz", "data.flip=true", "trainer.duration=3")
    assert column("floats", "loss") == column("integers", "loss")
    for key in ("metrics", "test", "validated_on"):
        assert result("floats")[key] == result("integers")[key]


def test_normalised_images_reach_the_model_as_they_are_and_whole_floats_can_be_regressed(train):
    normalised = PIXELS / 99 - 1
    np.savez("a.npz", **three_parts(x=normalised, y=LABELS.astype("float64")))
    (image,), _ = first_train_batch(load("a.npz", limit=1))
    assert any(np.allclose(image.permute(1, 2, 0), saved, atol=1e-6) for saved in normalised)
    run = train("run", "data=arrays", "data.path=a.npz", "task=regression")
    assert "val_absolute_error" in result(run)["metrics"]


def test_float_targets_are_regressed_without_broadcasting(cli):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = x @ [3, -1]
    np.savez("line.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    cli(
        "data=arrays",
        "data.path=line.npz",
        "task=regression",
        "model=mlp",
        "model.depth=0",
        "optimizer=sgd",
        "trainer.duration=200",
        "hydra.run.dir=run",
    )
    assert result("run")["metrics"]["val_loss"] < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("val_fraction", [0, 0.2])
def test_loading_holds_one_copy(dtype, val_fraction):
    # The images must dwarf the sample of them that is copied to be measured.
    rows = 2**17 if dtype == "uint8" else 2**14
    x = np.ones((rows, 32, 32), dtype)
    y = np.arange(rows) % 2
    np.savez("a.npz", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    normalisation = {"mean": 0.5, "std": 0.5} if dtype == "uint8" else {}
    tracemalloc.start()
    load("a.npz", val_fraction=val_fraction, **normalisation)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 < peak / x.nbytes < 1.3


def counts(highest, dtype="float32"):
    """Return two images of one channel, with every whole value from 0 to `highest`."""
    return (np.arange(8).reshape(2, 2, 2, 1) % (highest + 1)).astype(dtype)


@pytest.mark.parametrize(
    ("x_train", "x_test"),
    [(counts(3), counts(1)), (counts(1), counts(3)), (counts(3, "uint8"), counts(1, "int64"))],
)
def test_a_count_means_the_same_in_every_set(x_train, x_test):
    path = save_arrays(x_train=x_train, y_train=[0, 1], x_test=x_test, y_test=[0, 1])
    feed = load(path)
    train_inputs, labels = first_train_batch(feed)
    test_inputs, _ = only_eval_batch(feed)
    one_in_train = train_inputs[labels == 0].flatten()[1]
    assert test_inputs[0].flatten()[1] == one_in_train != 0


def test_a_further_validation_set_is_on_the_training_sets_scale():
    np.savez("more", x=counts(1), y=[0, 1])
    path = save_arrays(x_train=counts(3), y_train=[0, 1], x_test=counts(3), y_test=[0, 1])
    feed = load(path, mean=0, std=1, extra_val={"more": "more.npz"})
    ((inputs, _),) = eval_batches(feed, "val_more")
    assert inputs.max() == pytest.approx(1 / 255)


def test_whole_prices_are_values_under_a_task_that_regresses(train):
    sizes = np.arange(20.0)
    prices = -5 + 2_000_000 * np.arange(20)
    np.savez("houses", x_train=sizes, y_train=prices, x_test=[0.5], y_test=[999_995.5])
    train("run", "data=arrays", "data.path=houses.npz", "task=regression")
    assert harness.load_model("run")(torch.zeros(1, 1)).shape == (1, 1)
    # So few updates leave the model's outputs near 0.
    assert result("run")["test"]["test_loss"] == pytest.approx(999_995.5**2, rel=0.01)


def test_images_on_mps_are_not_channels_last(monkeypatch):
    monkeypatch.setattr("harness.data.images.augment.Augment.__post_init__", lambda self: None)
    source = Arrays(path="unread.npz")
    layouts = {}
    for name in ("cpu", "cuda", "mps"):
        augment = source.build_augment(PIXELS, len(PIXELS), 0, torch.device(name))
        layouts[name] = augment.describe_output(DataInfo(fingerprint="")).channels_last
    assert layouts == {"cpu": True, "cuda": True, "mps": False}
