"""Manifests, the store, and both ends of a transfer, on real files."""

import io
import json
import os
import shutil
import socket
import threading
import time
from contextlib import suppress

import pytest

from dibs.client.snapshots import hashes
from dibs.client.snapshots.scan import take_snapshot
from dibs.model.errors import DibsError, Invalid, NotFound, TooLarge
from dibs.node.snapshots.trees import Tree
from dibs.snapshots.content import ContentStore
from dibs.snapshots.folders import open_regular
from dibs.snapshots.manifest import FileEntry, digest_of, read_manifest
from dibs.snapshots.pipe import Pipe, packed
from dibs.snapshots.results import read_written, serve_results
from dibs.snapshots.transfer import FileChanged, receive_snapshot, send_snapshot

MIB, DAY = 2**20, 86400
SOUND = {"original": "/o", "commit": None, "branch": None, "folders": ["d"]}
SOUND |= {"files": [], "links": [], "left_out": []}


def file_at(path, digest="0" * 64, size=0, mode=0o644):
    return [path, digest, size, mode, 0]


@pytest.mark.parametrize(
    "change",
    [
        *({"files": [file_at(p)]} for p in ("../a", "/a", "d/../../a", "d//a", "", "a\0", "d")),
        *({"files": [file_at(p)]} for p in (".git", "d/.GIT", "\ud800", "\udcc3\udca9", "e/a")),
        *({"links": [["d/l", to]]} for to in ("/etc", "../..", "../l2/..", "", "../../o")),
        {"links": [["l", "d"]], "files": [file_at("l/a")]},
        {"left_out": [["l", "/etc", True]], "folders": ["l", "l/a"]},
        {"folders": [".dibs-snapshot"]},
        {"files": [file_at("a", digest="../" * 21 + "a")]},
        {"files": [file_at("a", mode=0o4755)]},
        {"files": [file_at("a", size=-1)]},
        {"files": [file_at("a", size=1), file_at("b", size=2)]},
        {"files": [["a"]]},
        {"commit": "--upload-pack=x"},
        {"branch": "-d"},
    ],
    ids=ascii,
)
def test_a_manifest_that_leaves_its_tree_or_is_unsound_is_refused(change):
    read_manifest(json.dumps(SOUND | {"links": [["d/l", "../d"]]}).encode())
    with pytest.raises(Invalid):
        read_manifest(json.dumps(SOUND | change).encode())


@pytest.mark.parametrize("path", ["../a", "/a", "a/../../b", ".git/hooks/pre-commit", "a/.git"])
def test_a_listing_that_leaves_the_tree_is_refused(path):
    assert read_written(["a/b", 1, None, None, None]).path == "a/b"
    with pytest.raises(Invalid):
        read_written([path, 1, None, None, None])


def between(near, far):
    """Runs two ends of a transfer, and returns what `near` does. An error of `far` is sent."""
    ours, theirs = socket.socketpair()

    def serve():
        with theirs, theirs.makefile("rb") as source, suppress(OSError):
            pipe = Pipe(source, theirs.sendall)
            try:
                far(pipe)
            except DibsError as error:
                pipe.send_error(error)
            pipe.flush()

    (thread := threading.Thread(target=serve)).start()
    try:
        with ours, ours.makefile("rb") as source:
            return near(Pipe(source, ours.sendall))
    finally:
        thread.join()


class Desk:
    """A work tree, and the store that it is sent to."""

    def __init__(self, folder):
        self.folder, self.tree = folder, folder / "tree"
        self.tree.mkdir()

    def store(self):
        return ContentStore(str(self.folder / "content"), 1)

    def upload(self, limit=100 * MIB, in_use=(), meanwhile=lambda: None, **files):
        """Returns the snapshot's digest, and notes in `sent` which files were asked for."""
        for name, content in files.items():
            (self.tree / name).write_bytes(content)
        manifest, self.sent = take_snapshot(str(self.tree)).manifest, []
        digest = digest_of(encoded := manifest.encode())
        meanwhile()

        def open_file(file):
            self.sent.append(file.path)
            return open_regular(str(self.tree / file.path))

        between(
            lambda pipe: send_snapshot(pipe, encoded, lambda: manifest.files, open_file),
            lambda pipe: receive_snapshot(pipe, self.store(), digest, limit, in_use),
        )
        return digest

    def build(self, digest, name="job"):
        tree = Tree(str(self.folder / "trees"), name, "/nowhere", None)
        return tree, self.folder / tree.build(self.store(), digest, None)["path"]

    def age(self, seconds):
        for path in self.folder.glob("content/1/manifests/*"):
            os.utime(path, (then := path.stat().st_mtime - seconds, then))

    def stored(self):
        return {path.read_bytes()[:1] for path in self.folder.glob("content/1/[fp]*/*")}


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("DIBS_SNAPSHOT_ROOT", str(tmp_path / "copies"))
    return Desk(tmp_path)


def test_a_file_is_read_again_unless_it_is_old_and_untouched(desk, monkeypatch):
    read, real = [], hashes._read
    monkeypatch.setattr(hashes, "_read", lambda path: read.append(path) or real(path))
    # On a disk with a coarse clock, a second write leaves every time as it was.
    monkeypatch.setattr(hashes, "signature", lambda found: [found.st_size])
    assert desk.upload(a=b"1") != desk.upload(a=b"2")
    assert (len(read), desk.sent) == (2, ["a"])
    later = time.time_ns() + 10**10
    monkeypatch.setattr(time, "time_ns", lambda: later)
    assert desk.upload() == desk.upload()
    assert (len(read), desk.sent) == (3, [])


def test_an_edit_that_restores_the_files_time_is_seen(desk, monkeypatch):
    monkeypatch.setattr(hashes, "_SETTLED_NS", -(10**9))
    first, was = desk.upload(a=b"1"), (desk.tree / "a").stat()
    while (desk.tree / "a").stat().st_ctime_ns == was.st_ctime_ns:
        (desk.tree / "a").write_bytes(b"2")
        os.utime(desk.tree / "a", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert desk.upload() != first


def test_a_file_that_changes_before_it_is_sent_is_not_stored_but_one_that_grows_is(desk):
    with pytest.raises(FileChanged, match="'a' changed"):
        desk.upload(a=b"1", meanwhile=lambda: (desk.tree / "a").write_bytes(b"2"))
    assert not list(desk.folder.glob("content/1/files/*"))
    digest = desk.upload(meanwhile=lambda: (desk.tree / "a").write_bytes(b"2 and more"))
    assert (desk.build(digest)[1] / "a").read_bytes() == b"2"


def test_bytes_that_do_not_have_their_stated_hash_are_refused(desk):
    encoded = json.dumps(SOUND | {"files": [file_at("a", digest_of(b"1"), 1)]}).encode()

    def lie(pipe):
        pipe.receive()
        pipe.send_bytes(encoded)
        pipe.receive()
        pipe.send_bytes(b"2")
        pipe.receive()

    with pytest.raises(Invalid, match="another hash"):
        between(lie, lambda pipe: receive_snapshot(pipe, desk.store(), digest_of(encoded), MIB, ()))
    assert (desk.stored(), desk.store().renew(digest_of(encoded))) == (set(), False)


@pytest.mark.parametrize("offset", [float("inf"), -1, 4, 1.5, "1", None])
def test_a_request_for_bytes_outside_a_file_is_refused(offset):
    file = FileEntry("a", digest_of(b"abc"), 3, 0o644, 0)
    pipe = Pipe(io.BytesIO(packed(False) + packed([[file.digest, offset]]) + packed(True)), len)
    with pytest.raises(Invalid, match="a part of a file that the file lacks"):
        send_snapshot(pipe, b"", lambda: [file], lambda _: io.BytesIO(b"abc"))


def test_a_damaged_file_makes_no_tree_and_is_sent_again(desk):
    digest = desk.upload(a=b"1", b=b"2")
    (desk.folder / "content/1/files" / digest_of(b"2")).write_bytes(b"3")
    with pytest.raises(NotFound):
        desk.build(digest)
    assert os.listdir(desk.folder / "trees/job") == []
    assert (desk.upload(), desk.sent) == (digest, ["b"])
    assert (desk.build(digest)[1] / "b").read_bytes() == b"2"


def test_a_full_store_gives_up_its_oldest_unused_snapshots_or_refuses_before_any_file(desk):
    limit = 3 * MIB + MIB // 2
    oldest = desk.upload(w=b"a" * MIB)
    for letter in (b"b", b"c"):
        desk.age(3600)
        desk.upload(w=letter * MIB)
    desk.upload(limit, [oldest], w=b"d" * MIB)
    assert desk.stored() == {b"a", b"c", b"d"}
    with pytest.raises(TooLarge, match="max_snapshot_storage"):
        desk.upload(limit, [oldest], w=b"e" * MIB)
    assert (desk.sent, desk.stored()) == ([], {b"a", b"c", b"d"})


def test_a_sweep_takes_abandoned_uploads_and_old_snapshots_but_none_in_use(desk):
    used, _ = desk.upload(w=b"a"), desk.upload(w=b"b")
    with pytest.raises(FileChanged):
        desk.upload(w=b"c" * MIB, meanwhile=lambda: (desk.tree / "w").write_bytes(b"c" * (MIB - 1)))
    for days, left in ((0, b"abc"), (2, b"ab"), (14, b"a")):
        desk.age(days * DAY)
        desk.store().sweep([used])
        assert b"".join(sorted(desk.stored())) == left


def test_a_change_counts_whatever_the_files_time_and_a_read_only_tree_is_removed(desk):
    tree, path = desk.build(desk.upload(a=b"1", b=b"2"))
    was = (path / "a").stat()
    (path / "b").touch()
    os.mkfifo(path / "fifo")
    assert tree.survey()["files"] == 0
    (path / "a").write_bytes(b"9")
    os.utime(path / "a", ns=(was.st_atime_ns, was.st_mtime_ns))
    (path / "out").symlink_to(desk.tree)
    assert (tree.survey()["files"], desk.stored()) == (2, {b"1", b"2"})
    path.chmod(0o500)
    tree.remove()
    assert (os.listdir(desk.folder / "trees"), sorted(os.listdir(desk.tree))) == ([], ["a", "b"])


def test_a_node_hands_over_nothing_by_way_of_a_link_or_of_dots(desk):
    _, path = desk.build(desk.upload(a=b"1"))
    (path / "folder").symlink_to(desk.tree)
    (path / "file").symlink_to(desk.tree / "a")
    os.mkfifo(path / "fifo")

    def ask(pipe):
        list(iter(pipe.receive, None))
        for name in ("folder/a", "file", "fifo"):
            pipe.send([[name, 0]])
            assert list(pipe.receive()) == ["trouble"]
        pipe.send([["../../../tree/a", 0]])
        pipe.receive()

    with pytest.raises(Invalid, match="leaves the snapshot"):
        between(ask, lambda pipe: serve_results(pipe, str(path), is_shared=False))


def test_what_a_job_wrote_beside_its_tree_counts_and_is_named_to_a_fetch(desk):
    tree, path = desk.build(desk.upload(a=b"1"))
    (path / "../results").mkdir()
    (path / "../results/ckpt").write_bytes(b"12345")
    assert (tree.survey()["files"], tree.survey()["written"]) == (1, 5)
    _, entry = between(lambda pipe: list(iter(pipe.receive, None)), tree.serve)
    assert f"{path.parent}/results" in read_written(entry).trouble
    path.rename(path.with_name("moved"))
    assert tree.survey()["files"] == 2


def test_a_tree_that_cannot_be_looked_at_does_not_pass_for_an_empty_one(desk):
    tree, path = desk.build(desk.upload(a=b"1"))
    path.parent.rename(desk.folder / "elsewhere")
    path.parent.symlink_to(path.parent)  # unlike a lack of rights, this stops root too
    with pytest.raises(OSError, match="symbolic links"):
        tree.survey()


def test_a_tree_with_results_that_has_gone_is_not_made_anew_in_silence(desk):
    tree, _ = desk.build(digest := desk.upload(a=b"1"))
    tree.build(desk.store(), digest, None, resumes=True)
    step = Tree(str(desk.folder / "trees"), "step", "/nowhere", None)
    tree.remove()
    for each, earlier in ((tree, None), (step, tree)):
        with pytest.raises(NotFound, match="no longer"):
            each.build(desk.store(), digest, earlier, resumes=True)
    assert os.listdir(desk.folder / "trees") == []


def test_only_dibs_own_old_folders_and_notes_are_removed_from_a_root_that_others_use(desk):
    unused, root = take_snapshot(str(desk.tree)).copy, desk.folder / "copies"
    (root / "mine").mkdir()
    (desk.tree / "old").touch()
    for path in (unused, root / "mine", desk.tree / "old"):
        os.utime(path, (0, 0))
    take_snapshot(str(desk.tree))
    assert (os.path.exists(unused), (root / "mine").exists()) == (False, True)
    (notes,) = root.glob(".notes*")
    shutil.rmtree(notes)
    notes.symlink_to(desk.tree)
    with pytest.raises(Invalid, match="not a folder of your own"):
        take_snapshot(str(desk.tree))
    assert os.listdir(desk.tree) == ["old"]
