import gzip
import hashlib
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import functional as reference

from harness import InputError
from harness.data import Arrays, Digits, Download, ImageFolder
from harness.data.images import decoding, downloads
from harness.engine.feed import BatchSplit
from tests.support import essence, result

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(1, 256, size=(12, 6, 5, 3), dtype=np.uint8)


def arrays(keys=(), **changes):
    stored = {
        "x_train": PIXELS,
        "y_train": np.arange(12),
        "x_test": PIXELS[:5],
        "y_test": np.arange(5),
        **changes,
    }
    np.savez("data.npz", **{name: array for name, array in stored.items() if array is not None})
    return Arrays(path="data.npz", **dict(keys)).load(0, CPU)


def batches(feed, count, start=0):
    return [
        update.micro_batches[0][0]
        for update in islice(feed.train(start, None, BatchSplit()), count)
    ]


def test_augmentation_is_torchvisions_pad_crop_flip_and_normalise():
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    feed, used = arrays({"crop_pad": 1, "flip": True, "mean": mean, "std": std}), set()
    expected = {}
    for label, image in enumerate(PIXELS):
        padded = reference.pad(Image.fromarray(image), [1])
        for top, left, flip in np.ndindex(3, 3, 2):
            crop = reference.crop(padded, top, left, 6, 5)
            tensor = reference.to_tensor(reference.hflip(crop) if flip else crop)
            expected.setdefault(label, {})[top, left, flip] = reference.normalize(tensor, mean, std)
    for x, y in batches(feed, 12):
        assert x.is_contiguous(memory_format=torch.channels_last)
        for image, label in zip(x, y.tolist(), strict=True):
            (match,) = [
                k
                for k, option in expected[label].items()
                if torch.allclose(image, option, atol=1e-5)
            ]
            used.add(match)
    assert len(used) == 18
    (((x, _), _),) = feed.evaluate("val", BatchSplit())
    torch.testing.assert_close(x[2], expected[2][1, 1, 0])


def test_an_epoch_shows_each_example_once_in_a_new_order():
    labels = [y.tolist() for _, y in batches(arrays({"batch_size": 5}), 6)]
    first, second = ([y for batch in labels[at : at + 3] for y in batch] for at in (0, 3))
    assert list(map(len, labels)) == [5, 5, 2] * 2
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_held_out_examples_are_never_trained_on():
    feed = arrays({"val_fraction": 0.25})
    (((_, held), _),) = feed.evaluate("val", BatchSplit())
    assert len(held) == 3 and sorted(held.tolist() + batches(feed, 1)[0][1].tolist()) == list(
        range(12)
    )


def test_unset_statistics_are_measured():
    info = arrays().info
    assert info.mean == pytest.approx(PIXELS.mean((0, 1, 2)) / 255, abs=1e-4)
    assert info.std == pytest.approx(PIXELS.std((0, 1, 2)) / 255, abs=1e-4)


def test_the_digits_are_all_there():
    feed = Digits(batch_size=2000).load(0, CPU)
    (((_, test), _),) = feed.evaluate("val", BatchSplit())
    labels = torch.cat([batches(feed, 1)[0][1], test])
    assert len(labels) - 360 == Digits().train_size()
    assert labels.bincount().tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_column_labels_and_images_without_channels_work():
    feed = arrays(
        x_train=None,
        X_train=PIXELS[..., 0],
        x_test=PIXELS[:5, ..., 0],
        y_train=np.arange(12)[:, None],
    )
    x, y = batches(feed, 1)[0]
    assert (x.shape, y.shape, feed.info.num_classes) == ((12, 1, 6, 5), (12,), 12)


@pytest.mark.parametrize(
    ("changes", "said"),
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
def test_faulty_arrays_are_refused_by_name(changes, said):
    with pytest.raises(InputError, match=f"data.npz.*{said}"):
        arrays(**changes)


@pytest.fixture
def folder():
    for part in ("train", "Test"):
        for i, image in enumerate(PIXELS):
            Path("images", part, "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"images/{part}/{'ab'[i % 2]}/{i:02}.png")
    return Path("images")


def test_a_folder_as_people_have_it(folder):
    grey = Image.new("L", (5, 6), 51)
    (folder / "train/c/more").mkdir(parents=True)
    for name, mode in {"1.JPG": "L", "2.PNG": "RGBA", "3.gif": "P", "more/4.bmp": "RGB"}.items():
        grey.convert(mode).save(folder / "train/c" / name)
    for junk in (
        ".DS_Store",
        "train/.DS_Store",
        "train/a/._00.png",
        "train/a/Thumbs.db",
        "train/__MACOSX/a/x.png",
    ):
        (folder / junk).parent.mkdir(parents=True, exist_ok=True)
        (folder / junk).write_text("junk")
    feed = ImageFolder(path=folder, mean=0, std=1).load(0, CPU)
    x, y = batches(feed, 1)[0]
    assert feed.info.classes == ("a", "b", "c") and y.bincount().tolist() == [6, 6, 4]
    torch.testing.assert_close(x[y == 2], torch.full((4, 3, 6, 5), 0.2))


@pytest.mark.parametrize("memory", [4, 0])
@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("train/b/bad.png", None, "bad.png can't be read"),
        (
            "train/b/big.png",
            Image.new("RGB", (9, 9)),
            "data.image_size: set it, since sizes differ",
        ),
        ("train/b/deep.tif", Image.new("F", (5, 6), 900), "nothing says which is white"),
        ("Test/c/0.png", Image.new("RGB", (5, 6)), "c: the class has no training images"),
        ("train/loose.png", Image.new("RGB", (5, 6)), "loose.png has no class"),
    ],
)
def test_a_faulty_folder_is_refused_by_name(train, folder, name, content, said, memory):
    (folder / name).parent.mkdir(exist_ok=True)
    content.save(folder / name) if content else (folder / name).write_text("junk")
    train(
        "run",
        "data=image_folder",
        "data.path=images",
        f"data.memory_gb={memory}",
        "data.mean=0.5",
        "data.std=0.5",
        status=2,
    )
    assert said in train.said.err and "Traceback" not in train.said.err


def test_mixed_sizes_are_fitted_to_image_size(folder):
    Image.new("RGB", (40, 9)).save(folder / "train/a/wide.png")
    assert batches(ImageFolder(path=folder, image_size=4).load(0, CPU), 1)[0][0].shape == (
        13,
        3,
        4,
        4,
    )


def test_streaming_through_workers_equals_the_tuned_path_across_a_resume(cli, train, folder):
    common = [
        "data=image_folder",
        "data.path=images",
        "data.crop_pad=2",
        "data.flip=true",
        "trainer.duration=8",
    ]
    cli(
        "resume",
        train("streamed", *common, "data.memory_gb=0", "trainer.stop_at=4"),
        "data.workers=1",
    )
    streamed, resident = essence("streamed"), essence(train("resident", *common))
    del streamed["result"]["inputs"], resident["result"]["inputs"]  # each has its kind of checksum
    assert streamed == resident


def test_a_resume_does_not_read_the_epochs_earlier_images(folder, monkeypatch):
    feed, opened = ImageFolder(path=folder, memory_gb=0, workers=0, batch_size=2).load(0, CPU), []
    monkeypatch.setattr(decoding, "decode_image", lambda file, *_: opened.append(file) or PIXELS[0])
    batches(feed, 1, start=5)
    assert len(opened) == 2


def test_a_sweep_decodes_once(cli, folder, monkeypatch):
    opened, real = [], decoding.decode_image
    monkeypatch.setattr(decoding, "decode_image", lambda *args: opened.append(args) or real(*args))
    cli(
        "-m",
        "seed=0,1,2",
        "model=mlp",
        "data=image_folder",
        "data.path=images",
        "trainer.duration=1",
    )
    assert len(opened) == 24


@pytest.fixture
def server(monkeypatch):
    Path("served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(downloads, "_TRAIN_SIZES", dict.fromkeys(downloads._TRAIN_SIZES, 4))
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path("served").absolute())
    ) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{httpd.server_port}/"
        for name in ("CIFAR10", "CIFAR100"):
            kind = getattr(torchvision.datasets, name)
            monkeypatch.setattr(kind, "url", url + kind.filename)
        for name in ("MNIST", "FashionMNIST"):
            monkeypatch.setattr(getattr(torchvision.datasets, name), "mirrors", [url])
        yield
        httpd.shutdown()


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def serve_cifar(kind, monkeypatch):
    """Four images, in the layout of the real archive: image i is red at level 10 i."""
    data = np.zeros((4, 3072), np.uint8)
    data[:, :1024] = 10 * np.arange(4)[:, None]
    base = Path(kind.base_folder)
    base.mkdir()
    (base / "batch").write_bytes(pickle.dumps({"data": data, "labels": [0, 1, 2, 1]}))
    (base / "meta").write_bytes(pickle.dumps({"names": ["x", "y", "z"]}))
    with tarfile.open(f"served/{kind.filename}", "w:gz") as archive:
        archive.add(base)
    monkeypatch.setattr(kind, "tgz_md5", md5(f"served/{kind.filename}"))
    monkeypatch.setattr(
        kind, "meta", {"filename": "meta", "key": "names", "md5": md5(base / "meta")}
    )
    for listing in ("train_list", "test_list"):
        monkeypatch.setattr(kind, listing, [["batch", md5(base / "batch")]])


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar_downloads_once_into_the_users_cache(server, monkeypatch, name):
    kind = getattr(torchvision.datasets, name)
    serve_cifar(kind, monkeypatch)
    Download(name=name).load(0, CPU)
    Path("served", kind.filename).unlink()
    (((x, y), _),) = Download(name=name, mean=0, std=1).load(0, CPU).evaluate("val", BatchSplit())
    assert y.tolist() == [0, 1, 2, 1] and (x[3, :, 7, 7] * 255).round().tolist() == [30, 0, 0]


@pytest.mark.parametrize(
    ("option", "name"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST")]
)
def test_mnist_downloads_into_data_path(train, server, monkeypatch, option, name):
    kind = getattr(torchvision.datasets, name)
    for file, _ in kind.resources:
        images, labels = (
            struct.pack(">4i", 2051, 4, 28, 28) + bytes(range(196)) * 16,
            struct.pack(">2i", 2049, 4) + bytes([0, 1, 2, 9]),
        )
        Path("served", file).write_bytes(gzip.compress(images if "images" in file else labels))
    monkeypatch.setattr(
        kind, "resources", [(file, md5(f"served/{file}")) for file, _ in kind.resources]
    )
    assert result(train("run", f"data={option}", "data.path=here"))["data"]["input_shape"] == [
        1,
        28,
        28,
    ]
    assert Path("here", name, "raw").is_dir()


def test_offline_one_message_says_which_file_to_put_where(train, server, monkeypatch):
    train("run", "data=cifar10", "data.path=here", status=2)
    assert (
        f"in {Path('here').absolute()}" in train.said.err
        and "/cifar-10-python.tar.gz" in train.said.err
    )
    serve_cifar(torchvision.datasets.CIFAR10, monkeypatch)
    Path("served/cifar-10-python.tar.gz").rename("here/cifar-10-python.tar.gz")
    assert result(train("run", "data=cifar10", "data.path=here"))["status"] == "finished"
