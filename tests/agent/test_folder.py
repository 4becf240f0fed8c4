import os
import shutil

import pytest

from covey.agent import durable, keyfile
from covey.agent import folder as folders
from covey.agent.folder import Folder
from covey.protocol import sockets
from covey.protocol.cluster import View
from covey.protocol.errors import CoveyError

VIEW = View(7, "a", ("a",), ("a",), ("d",))


def opened(path):
    folder = Folder(path)
    folder.close()
    return folder


async def test_identity_and_view_outlive_a_restart_and_a_move(tmp_path):
    first = opened(tmp_path / "a")
    await first.update(view=VIEW)
    moved = opened((tmp_path / "a").rename(tmp_path / "b"))
    assert (moved.state.node, moved.state.view, moved.original()) == (first.state.node, VIEW, None)
    assert opened(tmp_path / "a").state.node != first.state.node
    assert moved.original() is None


def test_a_copy_knows_its_original_and_a_link_is_no_copy(tmp_path):
    original = opened(tmp_path / "a")
    copy = opened(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    (tmp_path / "link").symlink_to("a")
    assert (original.original(), opened(tmp_path / "link").original()) == (None, None)
    assert copy.original() == tmp_path / "a"
    shutil.rmtree(tmp_path / "a")
    assert copy.original() is None


def test_any_damaged_byte_is_noticed(tmp_path):
    opened(tmp_path)
    good = (tmp_path / "node").read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :]):
            (tmp_path / "node").write_bytes(bad)
            with pytest.raises(CoveyError, match=r"is damaged|has format"):
                folders.read_state(tmp_path)


def test_a_ledger_never_gets_a_new_identity(tmp_path):
    (tmp_path / "coordinator").mkdir()
    with pytest.raises(CoveyError, match="lost its identity"):
        Folder(tmp_path)


async def test_a_failing_disk_shows_and_what_it_missed_is_written_later(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    folder = opened(tmp_path)
    monkeypatch.setattr(folders, "_RETRY_S", 0)
    with monkeypatch.context() as patch:
        patch.setattr(durable, "replace", full)
        with pytest.raises(OSError, match="No space"):
            await folder.store(path=b"/never")
        await folder.update(view=VIEW)
        assert "No space left" in folder.trouble
    await folder._retry
    stored = folders.read_state(tmp_path)
    assert (folder.trouble, stored.view, stored.path) == (None, VIEW, os.fsencode(tmp_path))


def test_a_socket_works_at_a_long_path(tmp_path):
    deep = tmp_path.joinpath(*["x" * 100] * 5)
    deep.mkdir(parents=True)
    with sockets.listen(deep / "s"), sockets.listen(deep / "s"), sockets.connect(deep / "s") as client:
        assert sockets.peer(client) == (os.getpid(), os.geteuid(), os.getegid())


def test_a_key_file_may_have_been_through_an_editor_but_not_changed(tmp_path):
    path = tmp_path / "key"
    keyfile.generate(path)
    key, text = keyfile.read(path), path.read_text().strip()
    for edited in (f"\ufeff{text}\r\n", f"\n  {text}  \n\n", text.upper(), f"{text[:40]}\n{text[40:]}"):
        path.write_text(edited)
        assert keyfile.read(path) == key
    for damaged in ("", "secret", text[:-1], text + text, text[:20] + "01"[text[20] == "0"] + text[21:]):
        path.write_text(damaged)
        with pytest.raises(CoveyError, match="not a covey key"):
            keyfile.read(path)
