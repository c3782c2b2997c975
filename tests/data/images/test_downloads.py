"""CIFAR and MNIST, in copies of four images that a local server hands out."""

import gzip
import hashlib
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torchvision

from harness.data import Download
from harness.data.images import downloads
from tests.data.feeds import CPU, only_eval_batch
from tests.support import result


@pytest.fixture(autouse=True)
def _server(monkeypatch):
    """Serve the folder `served`, and make torchvision download from there."""
    Path("served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(downloads, "_TRAIN_SIZES", dict.fromkeys(downloads._TRAIN_SIZES, 4))
    handler = partial(SimpleHTTPRequestHandler, directory=Path("served").absolute())
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        for dataset in (torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100):
            monkeypatch.setattr(dataset, "url", url + dataset.filename)
        for dataset in (torchvision.datasets.MNIST, torchvision.datasets.FashionMNIST):
            monkeypatch.setattr(dataset, "mirrors", [url])
        yield
        server.shutdown()


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def serve_cifar(dataset, monkeypatch):
    """Serve four images, in the layout of the real archive: image i is red at level 10 i."""
    pixels = np.zeros((4, 3072), np.uint8)
    pixels[:, :1024] = 10 * np.arange(4)[:, None]
    folder = Path(dataset.base_folder)
    folder.mkdir()
    (folder / "batch").write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1, 2, 1]}))
    (folder / "meta").write_bytes(pickle.dumps({"names": ["x", "y", "z"]}))
    with tarfile.open(f"served/{dataset.filename}", "w:gz") as archive:
        archive.add(folder)

    # torchvision checks each file against a sum that it knows.
    monkeypatch.setattr(dataset, "tgz_md5", md5(f"served/{dataset.filename}"))
    meta = {"filename": "meta", "key": "names", "md5": md5(folder / "meta")}
    monkeypatch.setattr(dataset, "meta", meta)
    for file_list in ("train_list", "test_list"):
        monkeypatch.setattr(dataset, file_list, [["batch", md5(folder / "batch")]])


def serve_mnist(dataset, monkeypatch):
    """Serve four images and their labels, in the IDX format of the real files."""
    images = struct.pack(">4i", 2051, 4, 28, 28) + bytes(range(196)) * 16
    labels = struct.pack(">2i", 2049, 4) + bytes([0, 1, 2, 9])
    resources = []
    for name, _ in dataset.resources:
        file = Path("served", name)
        file.write_bytes(gzip.compress(images if "images" in name else labels))
        resources.append((name, md5(file)))
    monkeypatch.setattr(dataset, "resources", resources)


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar_downloads_once_into_the_users_cache(monkeypatch, name):
    dataset = getattr(torchvision.datasets, name)
    serve_cifar(dataset, monkeypatch)
    Download(name=name).load(0, CPU)
    Path("served", dataset.filename).unlink()
    images, labels = only_eval_batch(
        Download(name=name, mean=0, std=1, val_fraction=0).load(0, CPU)
    )
    assert labels.tolist() == [0, 1, 2, 1]
    assert (images[3, :, 7, 7] * 255).round().tolist() == [30, 0, 0]


@pytest.mark.parametrize(
    ("option", "name"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST")]
)
def test_mnist_downloads_into_data_path(train, monkeypatch, option, name):
    serve_mnist(getattr(torchvision.datasets, name), monkeypatch)
    run = train("run", f"data={option}", "data.path=here")
    assert result(run)["data"]["input_shape"] == [1, 28, 28]
    assert Path("here", name, "raw").is_dir()


def test_offline_one_message_says_which_file_to_put_where(train, monkeypatch):
    train("run", "data=cifar10", "data.path=here", status=2)
    assert f"in {Path('here').absolute()}" in train.said.err
    assert "/cifar-10-python.tar.gz" in train.said.err
    serve_cifar(torchvision.datasets.CIFAR10, monkeypatch)
    Path("served/cifar-10-python.tar.gz").rename("here/cifar-10-python.tar.gz")
    assert result(train("run", "data=cifar10", "data.path=here"))["status"] == "finished"
