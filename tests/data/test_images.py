import logging
import os
import pickle
import random
import struct

import numpy as np
import pytest
from PIL import Image

from libai.config import LazyConfig, get_config, instantiate
from libai.data import Mixup, build_image_train_loader, seek, transforms
from libai.data.datasets import (
    CIFAR10Dataset,
    CIFAR100Dataset,
    ImageFolderDataset,
    ImageNetDataset,
    MNISTDataset,
)
from libai.engine import DefaultTrainer
from libai.errors import ConfigError, DataError
from libai.runtime import flow
from tests.data.image_samples import idx, write_mnist, write_tree
from tests.logs import logged

NOISE = np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8)


def arrays(dataset):
    samples = [dataset[index] for index in range(len(dataset))]
    return np.stack([s.images.tensor.numpy() for s in samples]), [s.labels.tensor.item() for s in samples]


def test_mnist_files(tmp_path):
    pixels, labels = write_mnist(folder := tmp_path / "MNIST" / "raw")
    images, classes = arrays(MNISTDataset(tmp_path, train=False))
    assert np.allclose(images, pixels[:, None] / 255) and classes == labels.tolist()
    damaged = {"has 15 labels": idx(labels[1:]), "does not fit": idx(labels)[:-1], "not an idx": b"<html>"}
    for message, content in {**damaged, "Cannot unpack": b"\x1f\x8b\x08"}.items():
        (folder / "train-labels.idx1-ubyte").write_bytes(content)
        with pytest.raises(DataError, match=message):
            MNISTDataset(tmp_path)
    write_mnist(tmp_path / "FashionMNIST" / "raw")
    with pytest.raises(DataError, match="FashionMNIST.*Set root to one"):
        MNISTDataset(tmp_path)
    with pytest.raises(DataError, match="does not download"):
        MNISTDataset(tmp_path / "nothing", download=True)


def python2_pickle(key, labels):
    """The opcodes that Python 2 wrote for a dict with a NumPy array."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K\3M\0\x0c\x86"
        b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89"
        b"T" + struct.pack("<I", NOISE.size) + NOISE.tobytes() + b"tb"
    )
    listed = lambda name, xs: b"U%c%sq\7](" % (len(name), name) + b"".join(b"K%c" % x for x in xs) + b"e"
    content = (
        b"\x80\2}(" + listed(key, labels) + listed(b"coarse_labels", [1, 1, 1]) + b"U\4data" + array + b"u."
    )
    assert np.array_equal(pickle.loads(content, encoding="bytes")[b"data"], NOISE)
    return content


@pytest.mark.parametrize(
    ("kind", "name", "key"),
    [(CIFAR10Dataset, "test_batch", b"labels"), (CIFAR100Dataset, "test", b"fine_labels")],
)
def test_cifar_files(tmp_path, kind, name, key):
    labels, coarse = [9, 0, 4], b"\1" * (kind is CIFAR100Dataset)
    files = [
        (name, python2_pickle(key, labels)),
        (name, pickle.dumps({b"data": np.asfortranarray(NOISE), key: labels}, 4)),
        (
            f"{name}.bin",
            b"".join(coarse + bytes([x]) + row.tobytes() for x, row in zip(labels, NOISE, strict=True)),
        ),
    ]
    for file, content in files:
        (tmp_path / file).write_bytes(content)
        images, classes = arrays(kind(tmp_path, train=False))
        assert np.allclose(images, NOISE.reshape(3, 3, 32, 32) / 255) and classes == labels
    (tmp_path / file).write_bytes(content[:-1])
    with pytest.raises(DataError, match="records of"):
        kind(tmp_path, train=False)


def test_a_pickle_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "train").write_bytes(pickle.dumps({"data": MakesFolder(), "fine_labels": [0]}))
    with pytest.raises(DataError, match="never unpickles.*binary version"):
        CIFAR100Dataset(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_test_tree_that_lacks_a_class_keeps_the_numbers(tmp_path):
    write_tree(tmp_path / "train")
    write_tree(tmp_path / "val", ["red"])
    (tmp_path / "train" / ".ipynb_checkpoints").mkdir()
    for name in "._0.png", "Thumbs.db", "2.heic":
        (tmp_path / "val" / "red" / name).write_bytes(b"x")
    with logged(logging.WARNING) as lines:
        images, labels = arrays(ImageNetDataset(tmp_path, False, transforms.Resize([2, 3])))
    assert labels == [2, 2] and images.shape == (2, 3, 2, 3) and images[0, :, 0, 0].tolist() == [1, 0, 0]
    assert len(lines) == 1 and "1 files" in lines[0] and "2.heic" in lines[0]
    (tmp_path / "val" / "red" / "0.png").write_bytes(b"")
    with pytest.raises(DataError, match="red/0.png"):
        ImageNetDataset(tmp_path, False)[0]
    write_tree(tmp_path / "val", ["teal"])
    with pytest.raises(DataError, match="teal is not one of the classes"):
        ImageNetDataset(tmp_path, False)
    with pytest.raises(DataError, match="0.png has no class"):
        ImageFolderDataset(tmp_path / "train" / "red")


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    (folder := tmp_path / "a").mkdir()
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("RGB", (2, 4), "white").save(folder / "1.JPG", exif=sideways)
    Image.fromarray(np.full((2, 4), 0x3333, np.uint16)).save(folder / "2.png")
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(folder / "3.png")
    Image.new("CMYK", (4, 2), (0, 0, 0, 255)).save(folder / "4.tif")
    Image.new("1", (4, 2), 1).save(folder / "5.jpg", "PNG")
    images, _ = arrays(ImageFolderDataset(tmp_path))
    assert images.shape == (5, 3, 2, 4) and np.allclose(images.mean((1, 2, 3)), [1, 0.2, 1, 0, 1])


def test_transforms_against_numpy():
    pixels = NOISE[0].reshape(32, 32, 3)[:20]
    image, chw = Image.fromarray(pixels), pixels.transpose(2, 0, 1) / 255
    assert transforms.Resize(10)(image).size == (16, 10)
    assert np.array_equal(transforms.CenterCrop([10, 12])(image), pixels[5:15, 10:22])
    assert np.array_equal(transforms.RandomHorizontalFlip(1)(image), pixels[:, ::-1])
    normalized = transforms.Normalize([0.1, 0.2, 0.3], 0.5)(image)
    assert np.allclose(normalized, (chw - np.array([0.1, 0.2, 0.3])[:, None, None]) / 0.5, atol=1e-6)
    random.seed(0)
    framed = np.pad(pixels, [(1, 1), (1, 1), (0, 0)])
    crops = {transforms.RandomCrop([20, 32], padding=1)(image).tobytes() for _ in range(100)}
    assert crops == {framed[y : y + 20, x : x + 32].tobytes() for y in range(3) for x in range(3)}
    erased = (transforms.RandomErasing(1, scale=(0.25, 0.25))(normalized) != normalized).mean()
    assert erased == pytest.approx(0.25, abs=0.03)
    whole = transforms.RandomResizedCrop([20, 32], scale=(1, 1), ratio=(1.6, 1.6))(image)
    assert np.array_equal(whole, pixels)
    for source in image, image.convert("L"):
        changed = {transforms.RandAugment(1)(source).tobytes() for _ in range(200)}
        assert len(changed) > 18 and {len(one) for one in changed} == {len(source.tobytes())}
    assert len({transforms.ColorJitter(0.4, 0.4, 0.4)(image).tobytes() for _ in range(5)}) == 5
    with pytest.raises(ConfigError, match="before Normalize"):
        transforms.Compose([transforms.Normalize(0, 1), transforms.Resize(8)])(image)
    with pytest.raises(ConfigError, match="3 means.*1 channels"):
        transforms.Normalize([0, 0, 0], 1)(image.convert("L"))


@pytest.mark.parametrize("cutmix", [False, True])
def test_labels_are_mixed_as_the_pixels_are(cutmix):
    mixup = Mixup(3, mixup_alpha=float(not cutmix), cutmix_alpha=float(cutmix), label_smoothing=0.3)
    random.seed(0)
    labels = np.arange(40) % 2
    images = np.broadcast_to(labels[:, None, None, None], (40, 1, 9, 7)).astype(np.float32)
    mixed, targets = (x.numpy() for x in mixup(flow.tensor(images), flow.tensor(labels)))
    share = mixed.mean((1, 2, 3))
    assert np.allclose(targets, 0.1 + 0.7 * np.stack([1 - share, share, 0 * share], 1), atol=1e-6)
    assert len(set(share)) > 10 and (set(mixed.flat) == {0, 1}) == cutmix
    with pytest.raises(DataError, match="label 3"):
        mixup(flow.tensor(images[:2]), flow.tensor([0, 3]))


def test_augmentation_and_mixup_follow_the_position_alone(tmp_path):
    write_mnist(tmp_path, size=7)
    dataset = MNISTDataset(tmp_path, transform=transforms.RandomCrop(28, padding=4))

    def rows(batch_size, start=0, seed=0, **options):
        mixup = Mixup(10, cutmix_alpha=1.0)
        options.setdefault("num_workers", 0)
        loader, _, _ = build_image_train_loader(dataset, batch_size, seed=seed, mixup_func=mixup, **options)
        seek(loader, start)
        steps = zip(range(start, 12, batch_size), loader, strict=False)
        batches = [DefaultTrainer.get_batch(data, mixup_func=loader.mixup_func) for _, data in steps]
        return np.concatenate(
            [np.hstack([x.numpy().reshape(batch_size, -1) for x in b.values()]) for b in batches]
        )

    expected = rows(12)
    assert expected.shape == (12, 28 * 28 + 10) and ((expected[:, -10:] > 0.011).sum(1) == 2).sum() > 6
    assert np.array_equal(rows(1), expected) and np.array_equal(rows(3, num_workers=2), expected)
    assert np.array_equal(rows(7, start=5), expected[5:]) and not np.array_equal(rows(12, seed=1), expected)


@pytest.mark.parametrize(("name", "labels"), [("imagenet", (2,)), ("cifar100", (2, 100))])
def test_the_shipped_configs_load_batches(tmp_path, name, labels):
    for split, file in ("train", "train.bin"), ("val", "test.bin"):
        write_tree(tmp_path / split)
        (tmp_path / file).write_bytes(b"".join(b"\0\x63" + row.tobytes() for row in NOISE))
    cfg = get_config(f"common/data/{name}.py")
    LazyConfig.apply_overrides(cfg, [f"dataloader.train.dataset.0.root={tmp_path}"])
    train, _, _ = instantiate(cfg.dataloader.train, train_batch_size=2, num_workers=0)
    test = instantiate(cfg.dataloader.test[0], test_batch_size=2, num_workers=0)
    for loader, shape in (train, labels), (test, (2,)):
        batch = next(iter(loader))
        assert (tuple(batch.images.tensor.shape), tuple(batch.labels.tensor.shape)) == (
            (2, 3, 224, 224),
            shape,
        )
