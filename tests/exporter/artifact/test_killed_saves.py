"""A save is killed before each of its steps on the file system. The folder must be old or new, and usable."""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from exporter.artifact import folder as folders
from exporter.artifact.contents import Artifact, Origin
from exporter.artifact.manifest import Manifest, TensorSpec
from exporter.errors import ArtifactError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def checkpoint(value, module="model.mlir"):
    weight = TensorSpec("w", "parameter", "float32", (2,))
    manifest = Manifest("stablehlo", "train_step", module, (weight,), (), {"value": None}, {"value": None})
    files = {module: module.encode(), "shared.data": module.encode()}
    return Artifact(manifest, files, {"w": np.full(2, value, np.float32)}, Origin.TRAINING)


def summary(artifact):
    module = artifact.manifest.module
    assert artifact.read(module) == artifact.read("shared.data") == module.encode()
    return artifact.weights["w"][0], module


def as_a_vendor_reads(folder):
    module = json.loads((folder / "manifest.json").read_text())["module"]
    assert (folder / module).read_text() == (folder / "shared.data").read_text() == module
    return safetensors.numpy.load_file(folder / "weights.safetensors")["w"][0], module


def killed_at(step, action):
    """Does the action in a child, which is killed before that step. False if there are fewer steps."""
    if not (child := os.fork()):
        steps, status = itertools.count(), 1

        def watch(event, _):
            if event in STEPS and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            action()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("start", ["nothing", "empty folder", "same program", "other program"])
def test_a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new_one(tmp_path, start):
    old = {"same program": (1, "model.mlir"), "other program": (1, "old.mlir")}.get(start)
    new, seen = (2, "model.mlir"), set()
    for step in itertools.count():
        folder, copy = tmp_path / str(step) / "run", tmp_path / str(step) / "copy"
        (folder.parent if start == "nothing" else folder).mkdir(parents=True)
        if old:
            folders.write(checkpoint(*old), folder)
            (folder / "notes.txt").write_text("mine")
        if not killed_at(step, lambda: folders.write(checkpoint(*new), folder)):  # noqa: B023
            break
        if start == "same program" or (folder / "manifest.json").exists():
            assert as_a_vendor_reads(folder) in (old, new)
        if folder.exists():
            shutil.copytree(folder, copy)
        try:
            found = summary(folders.read(copy))
            assert as_a_vendor_reads(copy) == found
        except ArtifactError:
            found = None
        seen.add(found)
        shutil.rmtree(copy, ignore_errors=True)
        folders.write(checkpoint(3, "next.mlir"), folder)
        assert as_a_vendor_reads(folder) == (3, "next.mlir")
        ours = {"manifest.json", "weights.safetensors", "next.mlir", "shared.data"}
        assert set(os.listdir(folder)) == ours | ({"notes.txt"} if old else set())
        assert os.listdir(folder.parent) == ["run"]
    assert seen == {old, new}


def as_the_release_left_it(folder, moves):
    """The state after export-mlir 0.1.0 was killed, that many renames into a save."""
    staging = folder / ".export-mlir-partial-0123456789ab"
    folders.write(checkpoint(1, "old.mlir"), folder)
    folders.write(checkpoint(2), staging)
    (retired := staging / ".export-mlir-partial-old").mkdir()
    leaving = ["manifest.json", "weights.safetensors", "old.mlir", "shared.data"]
    arriving = ["model.mlir", "shared.data", "weights.safetensors", "manifest.json"]
    renames = [(folder / name, retired / name) for name in leaving]
    renames += [(staging / name, folder / name) for name in arriving]
    for source, destination in renames[:moves]:
        source.rename(destination)


@pytest.mark.parametrize("moves", range(1, 8))
def test_what_the_release_left_is_recovered_even_where_it_cannot_be_tidied(tmp_path, monkeypatch, moves):
    def read_only(*_):
        raise OSError(30, "Read-only file system")

    as_the_release_left_it(tmp_path, moves)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", read_only)
        patch.setattr(os, "unlink", read_only)
        assert summary(folders.read(tmp_path)) == (2, "model.mlir")
    assert summary(folders.read(tmp_path)) == as_a_vendor_reads(tmp_path) == (2, "model.mlir")
    assert len(os.listdir(tmp_path)) == 4


def test_the_recovery_can_be_killed_too(tmp_path):
    for step in itertools.count():
        as_the_release_left_it(folder := tmp_path / str(step), 1)
        if not killed_at(step, lambda: folders.read(folder)):
            break
        assert summary(folders.read(folder)) == (2, "model.mlir")


@pytest.mark.parametrize("earlier", [None, "model.mlir", "old.mlir"])
def test_files_reach_the_disk_before_their_names_and_names_before_the_save_ends(
    tmp_path, monkeypatch, earlier
):
    folder, events, fsync = tmp_path / "run", [], os.fsync
    if earlier:
        folders.write(checkpoint(1, earlier), folder)

    def noting_move(move):
        return lambda source, destination: (events.append(Path(destination)), move(source, destination))

    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "replace", noting_move(os.replace))
    monkeypatch.setattr(os, "rename", noting_move(os.rename))
    folders.write(checkpoint(2), folder)
    moves = [index for index, event in enumerate(events) if isinstance(event, Path)]
    written = [folder / "weights.safetensors"] if earlier == "model.mlir" else folder.iterdir()
    assert {path.stat().st_ino for path in written} <= set(events[: moves[0]])
    assert events[moves[-1]].parent.stat().st_ino in events[moves[-1] :]


def test_the_working_directory_stays_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value, module in enumerate(["model.mlir", "model.mlir", "other.mlir"]):
        folders.write(checkpoint(value, module), ".")
        assert as_a_vendor_reads(Path()) == (value, module)
