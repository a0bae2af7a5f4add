"""A folder holds one save or another, whatever interrupts a save or runs beside it."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import fnllm
from fnllm.models.checkpoint import atomic, hub, saving, tensors
from fnllm.models.lora import peft
from tests.marks import slow
from tests.models.test_saving import assert_same
from tests.training.batches import trained

CHANGES = "replace", "rename", "link", "symlink", "unlink", "rmdir", "mkdir"
SHARDED, WHOLE = 400_000, 10**9


@pytest.fixture(scope="module")
def loaded(tiny):
    return fnllm.load(tiny, "float32")


@pytest.fixture
def save(loaded, monkeypatch):
    """Saves a version. Each has its own weights, tokenizer config and template file."""

    def save(folder, version, shard_bytes=WHOLE):
        model, weights = loaded
        own = "tokenizer_config.json", f"additional_chat_templates/{version}.jinja"
        settings = model.origin.settings | dict.fromkeys(own, b'{"version": %d}' % version)
        origin = dataclasses.replace(model.origin, settings=settings)
        monkeypatch.setattr(saving, "SHARD_BYTES", shard_bytes)
        fnllm.save(folder, dataclasses.replace(model, origin=origin), scaled(weights, version))

    return save


@pytest.fixture
def save_adapter(loaded):
    adapter = jax.device_get(trained(loaded[0], rank=4, targets="v_proj"))

    def save(folder, rank):
        cut = {k: {"a": x["a"][:rank], "b": x["b"][:, :rank]} for k, x in adapter.items()}
        fnllm.save_adapter(folder, loaded[0], cut)
        return cut

    return save


def scaled(weights, gain):
    return jax.tree.map(lambda x: x * gain, jax.device_get(weights))


def visible(folder):
    """What any program reads there."""
    paths = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
    return {name: x.read_bytes() for name, x in paths.items() if not name.startswith(".")}


def is_tidy(folder):
    return not any(x.is_symlink() or x.name.startswith(".") for x in folder.rglob("*"))


@contextlib.contextmanager
def before_each_change(act):
    """Calls `act` before each change to a folder's entries, other than its own."""
    acting = threading.Lock()

    def change(real, *args, **keywords):
        if acting.acquire(blocking=False):
            try:
                act()
            finally:
                acting.release()
        return real(*args, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, functools.partial(change, getattr(os, name)))
        yield


@pytest.mark.parametrize(
    ("sizes", "has_links"),
    [
        ((SHARDED, WHOLE), True),
        (None, True),  # An adapter.
        (None, False),
        slow((SHARDED, WHOLE), False),
        *(
            slow((old, SHARDED), has_links)
            for old in (WHOLE, SHARDED)
            for has_links in (True, False)
        ),
    ],
    ids=str,
)
def test_a_kill_at_any_point_leaves_one_save(
    tmp_path, monkeypatch, save, save_adapter, sizes, has_links
):
    def write(version):
        save(folder, version, sizes[version - 1]) if sizes else save_adapter(folder, version)

    def copy():  # A killed process leaves the folder just as it is.
        left.append(tmp_path / str(len(left)))
        shutil.copytree(folder, left[-1], symlinks=True, copy_function=link)

    def refuse(*_):
        raise PermissionError("this file system has no links")

    folder, left, link = tmp_path / "folder", [], os.link
    write(1)
    (folder / "notes.txt").write_text("mine")
    old = visible(folder)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with before_each_change(copy):
        write(2)
    new, found = visible(folder), []
    assert is_tidy(folder) and new["notes.txt"] == b"mine"
    for each in left:
        seen = visible(each)
        assert seen in (old, new) or not (has_links or {"config.json", peft.CONFIG} & set(seen))
        found.append([old, new].index(visible(hub.find(each))))
        with pytest.raises(ZeroDivisionError), atomic.replacing(each):
            raise ZeroDivisionError  # The next save clears up before it writes anything.
        assert is_tidy(each) and visible(each) == (old, new)[found[-1]]
    assert found == sorted(found) and set(found) == {0, 1}


def test_ctrl_c_at_any_point_leaves_one_save(tmp_path, save_adapter):
    def interrupt():
        if next(changes) == point:
            raise KeyboardInterrupt

    save_adapter(tmp_path, 2)
    new = visible(tmp_path)
    for point in itertools.count():
        save_adapter(tmp_path, 1)
        old, changes = visible(tmp_path), itertools.count()
        assert is_tidy(tmp_path)
        with contextlib.suppress(KeyboardInterrupt), before_each_change(interrupt):
            save_adapter(tmp_path, 2)
        assert visible(tmp_path) in (old, new)
        if next(changes) <= point:
            break
    assert point > 2


def test_the_working_directory_and_a_link_stay_what_they_are(tmp_path, monkeypatch, save, loaded):
    save(real := tmp_path / "real", 1)
    (link := tmp_path / "link").symlink_to(real)
    inode = real.stat().st_ino
    monkeypatch.chdir(real)
    for version, name in (2, "."), (3, link):
        save(name, version)
        assert_same(fnllm.load(name, "float32")[1], scaled(loaded[1], version))
    assert link.is_symlink() and real.stat().st_ino == inode


def test_two_saves_take_turns(tmp_path, monkeypatch, save, loaded):
    def start_another(*args):
        monkeypatch.setattr(saving, "save_file", write)
        others.append(pool.submit(save, tmp_path, 2))
        with pytest.raises(TimeoutError):
            others[0].result(0.3)
        write(*args)

    write, others = saving.save_file, []
    monkeypatch.setattr(saving, "save_file", start_another)
    with ThreadPoolExecutor() as pool:
        save(tmp_path, 1, SHARDED)
        others[0].result()
    assert_same(fnllm.load(tmp_path, "float32")[1], scaled(loaded[1], 2))
    assert is_tidy(tmp_path) and len(list(tmp_path.glob("model*"))) == 1


@pytest.mark.parametrize("shard_bytes", [WHOLE, SHARDED])
def test_a_checkpoint_saved_over_as_it_loads_is_read_again(
    tmp_path, monkeypatch, save, loaded, shard_bytes
):
    def read(tensor):
        if next(reads) == 5:
            save(tmp_path, 2, shard_bytes)
        return real(tensor)

    save(tmp_path, 1)
    real, reads = tensors.FileTensor.read, itertools.count()
    monkeypatch.setattr(tensors.FileTensor, "read", read)
    model, weights = fnllm.load(tmp_path, "float32")
    assert_same(weights, scaled(loaded[1], 2))
    assert model.origin.settings["tokenizer_config.json"] == b'{"version": 2}'


def test_an_adapter_saved_over_as_it_loads_is_read_again_or_refused(
    tmp_path, monkeypatch, save_adapter, loaded
):
    def read(*args):
        saved.extend(save_adapter(tmp_path, x) for x in itertools.islice(ranks, 1))
        return real(*args)

    real, saved, ranks = peft.read_updates, [save_adapter(tmp_path, 1)], iter([2])
    monkeypatch.setattr(peft, "read_updates", read)
    assert_same(fnllm.load_adapter(tmp_path, loaded[0]), saved[1])
    ranks = itertools.cycle([1, 2])
    with pytest.raises(fnllm.InputError, match="changed while it was being read"):
        fnllm.load_adapter(tmp_path, loaded[0])
