"""CachedDataset without `freeze`: the dataset always runs, and each file is decoded once."""

import contextvars
import copy
import io
import os
import pickle
import random
import sys
import threading
import warnings

import numpy as np
import pytest
from PIL import Image, ImageFile

import shmstage
from shmstage import CachedDataset, InvalidArgumentError, Loader
from tests.cache.photographs import NBYTES, Photographs, Stream, decoded, encoded
from tests.helpers import START_METHODS, Child, assert_same, run_script, segments
from tests.loader.test_inherited import Calls


def counts(cache):
    return cache.stats().misses, cache.stats().hits


def epochs(dataset, count=3, **options):
    loader = Loader(dataset, 4, shuffle=True, seed=0, **options)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("method", [None, *START_METHODS])
def test_epochs_are_the_datasets_own_and_each_file_is_decoded_once(method):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method} if method else {}
    found = epochs(cache := CachedDataset(Photographs(), "1MB"), **options)
    assert_same(found, epochs(Photographs(), **options | {"multiprocessing_context": method and "fork"}))
    assert counts(cache) == (16, 32) and cache.stats().samples == 16 and 0 < cache.stats().nbytes - 16 * NBYTES < 1600


def test_it_serves_a_loaders_threads():
    found = epochs(cache := CachedDataset(Calls(decoded, 16), 0), num_threads=4)
    assert_same(found, epochs(Calls(decoded, 16)))
    assert counts(cache) == (16, 32)


def test_it_serves_an_iterable_dataset():
    cache = CachedDataset(Stream(), 0, transform=np.flipud)
    assert isinstance(cache, CachedDataset) and not hasattr(cache, "__len__")
    for workers in (0, 1):
        assert_same(list(Loader(cache, None, num_workers=workers)), list(map(np.flipud, Stream())))
    assert counts(pickle.loads(pickle.dumps(cache))) == (8, 8)


@pytest.mark.usefixtures("forking")
def test_in_torchs_loader_it_is_the_same_kind_of_dataset():
    data = pytest.importorskip("torch").utils.data

    class Iterable(Stream, data.IterableDataset):
        pass

    for dataset, kind in ((Iterable(), data.IterableDataset), (Calls(decoded, 8), data.Dataset)):
        loader = data.DataLoader(cache := CachedDataset(dataset, 0), 8, num_workers=1)
        for _ in range(2):
            assert_same([batch.numpy() for batch in loader], [np.stack(list(Stream()))])
        assert isinstance(cache, kind) and counts(cache) == (8, 8)


def test_a_batch_that_the_dataset_loads_at_once_stays_so():
    class Centred:
        def __len__(self):
            return 8

        def __getitems__(self, indices):
            return [index - min(indices) for index in indices]

    assert [batch.tolist() for batch in Loader(CachedDataset(Centred(), 0), 4)] == [[0, 1, 2, 3]] * 2


def test_a_file_counts_by_its_content_and_not_by_its_name(tmp_path):
    cache = CachedDataset(Calls(lambda index: np.array(Image.open(tmp_path / f"{index}.jpg")), 2), 0)
    for first, second in ((0, 0), (1, 0)):
        (tmp_path / "0.jpg").write_bytes(encoded(first)), (tmp_path / "1.jpg").write_bytes(encoded(second))
        assert_same([cache[0], cache[1]], [decoded(first), decoded(second)])
    assert counts(cache) == (2, 2)


def test_a_file_that_is_overwritten_as_it_is_decoded_is_not_kept(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(first := encoded(0, "PNG"))
    cache, prepare = CachedDataset(Calls(lambda _: np.array(Image.open(path)), 1), 0), ImageFile.ImageFile.load_prepare

    def overwrite(image):
        path.write_bytes(encoded(1, "PNG"))
        image.fp.seek(0, os.SEEK_END)  # which empties its buffer
        prepare(image)

    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load_prepare", overwrite)
        assert (cache[0] != np.array(Image.open(io.BytesIO(first)))).any()
    path.write_bytes(first)
    assert_same(cache[0], np.array(Image.open(path)))


def test_the_rest_of_the_program_calls_the_library_itself():
    def read(index):
        apart = contextvars.Context()  # under free threading, a new thread would inherit this read's context
        (other := threading.Thread(target=apart.run, args=(decoded, index + 100))).start()
        other.join()
        return decoded(index)

    before = ImageFile.ImageFile.load, Image._getdecoder
    (cache := CachedDataset(Calls(read, 1), 0))[0], decoded(0)
    assert counts(cache) == (1, 0) and (ImageFile.ImageFile.load, Image._getdecoder) == before


def test_it_imports_no_decoder_and_serves_one_that_the_dataset_imports():
    code = """
        class Late:
            def __len__(self): return 2
            def __getitem__(self, index):
                if index:
                    from tests.cache.photographs import decoded
                    return decoded(0)
        cache = shmstage.CachedDataset(Late(), 0)
        cache[0]
        assert not {"PIL", "cv2", "soundfile", "torch", "torchvision"} & sys.modules.keys()
        cache[1], cache[1]
        assert (cache.stats().misses, cache.stats().hits) == (1, 1)
        assert type(sys.modules["PIL.ImageFile"].__loader__).__name__ == "SourceFileLoader"
    """
    run_script(code)


def test_it_warns_once_if_nothing_is_decoded():
    cache = CachedDataset(range(200), 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        [cache[index] for index in range(63)], list(CachedDataset(Photographs(70), 0))
        assert not caught
        list(cache)
    assert len(caught) == 1 and "memoize" in str(caught[0].message) and "freeze=True" in str(caught[0].message)


def test_a_tiny_image_is_not_kept():
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
    cache = CachedDataset(Calls(lambda _: Image.open(file).getpixel((0, 0)), 1), 0)
    assert [cache[0], cache[0]] == [(0, 0, 0)] * 2 and counts(cache) == (2, 0) and not cache.stats().samples


def hits_in_each(cache, indices, count):
    found, shuffler = [], random.Random(0)
    for _ in range(count):
        before = cache.stats().hits
        cache.__getitems__(shuffler.sample(indices, len(indices)))
        found.append(cache.stats().hits - before)
    return found


def test_a_full_cache_keeps_what_it_has_until_that_goes_unread_for_some_passes():
    cache = CachedDataset(Calls(decoded, 200), 20.5 * NBYTES)
    assert hits_in_each(cache, range(60), 12) == [0] + [20] * 11
    later = hits_in_each(cache, range(100, 160), 16)
    assert later[:2] == [0, 0] and later[-3:] == [20] * 3
    assert cache.stats().samples == 20 and cache.stats().nbytes <= 20.5 * NBYTES


def test_a_file_that_is_read_again_at_once_is_not_taken_for_a_pass():
    cache = CachedDataset(Calls(lambda index: [decoded(index) for _ in range(4)], 60), 20.5 * NBYTES)
    assert hits_in_each(cache, range(60), 8)[1:] == [80] * 7


def test_any_datasets_share_a_name():
    first, second = (CachedDataset(Photographs(length), 0, shared_name="a") for length in (4, 6))
    list(first), list(second)
    assert counts(first) == (6, 4)
    first.clear()
    assert not second.stats().samples


def test_a_transform_gets_a_private_copy():
    def spoil(sample):
        sample["array"][:] = 9
        sample["image"].putpixel((0, 0), 9)
        sample["boxes"].clear()

    dataset = [{"array": np.zeros(2), "image": Image.new("L", (1, 1)), "boxes": [1]}]
    CachedDataset(dataset, 0, transform=spoil)[0]
    assert (dataset[0]["array"].sum(), dataset[0]["image"].getpixel((0, 0)), dataset[0]["boxes"]) == (0, 0, [1])


def test_attributes_are_the_datasets_and_a_copy_has_its_own():
    cache = CachedDataset(dataset := Photographs(), 0)
    (other := copy.copy(cache)).first = 5
    cache.length, cache.new = 3, True
    assert (len(cache), dataset.new, dataset.first, other.first, len(other)) == (3, True, 0, 5, 16)
    assert CachedDataset(np.arange(12).reshape(6, 2), 0)[[1, 3]].tolist() == [[2, 3], [6, 7]]


def test_wrapping_and_starting_a_worker_look_at_none_of_the_dataset(tmp_path):
    class Untouchable(list):
        __iter__ = __reduce_ex__ = lambda *_: os._exit(1)

    def job():
        (dataset := Photographs(4)).files = Untouchable()
        options = [{"path": tmp_path, "disk_limit": 0, "shared_name": "a"}, {"freeze": True}]
        return [len(list(Loader(CachedDataset(dataset, 0, **each), 2, num_workers=1))) for each in options]

    assert Child(job).result() == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "options", "text"),
    [
        ((3, 0), {}, "__getitem__"),
        ((iter([1]), 0), {"freeze": True}, "map-style"),
        (([1], "much"), {}, "memory_limit"),
        (([1], "900TiB"), {}, "this machine's memory"),
        (([1], 0), {"transform": 3}, "transform"),
        (([1], 0), {"version": 2}, "version"),
        (([1], 0), {"freeze": "no"}, "freeze"),
        (([1], 0), {"disk_limit": 5}, "needs path"),
        (([1], 0), {"path": "a", "disk_limit": "much"}, "disk_limit"),
        (([1], 0), {"path": 3}, "a folder"),
        (([1], 0), {"path": sys.executable}, "a folder"),
    ],
)
def test_bad_input_is_named(arguments, options, text):
    with pytest.raises(InvalidArgumentError, match=text):
        CachedDataset(*arguments, **options)
    assert not segments()


def test_a_limit_that_fits_no_file_is_refused():
    with pytest.raises(InvalidArgumentError, match="no sample fits the cache's memory_limit of 8 B"):
        list(CachedDataset(Photographs(40), 8))


def test_a_pickle_of_a_cache_or_a_list_loads_after_its_job_has_ended():
    def job():
        cache = CachedDataset(Photographs(2), 0)
        return pickle.dumps((list(cache) and cache, shmstage.SharedList("abc", shared_name="a")))

    cache, items = pickle.loads(Child(job).result())
    assert (cache.stats().samples, len(list(cache)), list(items)) == (0, 2, ["a", "b", "c"])
