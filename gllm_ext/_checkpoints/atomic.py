"""Replaces a file, or some files of a folder, wholly or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path`, or of what it links to, if the block succeeds."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, where a file is to be written")
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path} is not a regular file, and is never replaced")
    with _workspace(target.parent, path) as workspace:
        temporary = workspace / "draft"
        yield temporary
        if target.is_file():
            shutil.copymode(target, temporary)
        _sync(temporary)
        temporary.replace(target)


@contextmanager
def replacing_files(folder: Path, superseded: Callable[[Collection[str]], Collection[str]]) -> Iterator[Path]:
    """Gives an empty folder to fill, whose entries move into `folder` if the block succeeds.

    `superseded` takes their names, and gives those of further entries that must go. All else in `folder` stays.
    """
    exists = folder.exists()
    if exists and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, where a folder is to be written")
    target = Path(os.path.realpath(folder))
    # The workspace goes inside an existing folder, which may be a mount point or the only place that can be written.
    with _workspace(target if exists else target.parent, folder) as workspace:
        temporary, backup = workspace / "draft", workspace / "old"
        temporary.mkdir()
        yield temporary
        for path in temporary.rglob("*"):
            _sync(path)
        if not exists:
            temporary.rename(target)
            return
        backup.mkdir()
        new = sorted(path.name for path in temporary.iterdir())
        old = sorted(name for name in {*new, *superseded(new)} if os.path.lexists(folder / name))
        _move_all(
            [(folder / name, backup / name) for name in old] + [(temporary / name, folder / name) for name in new]
        )


def scratch_folder(goal: Path) -> AbstractContextManager[Path]:
    """Gives a hidden folder beside what is to be written, since the system's may be small or held in memory."""
    target = Path(os.path.realpath(goal))
    return _workspace(target if target.is_dir() else target.parent, goal)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))  # A move is noted first, since an interrupt may come right after it.
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                destination.rename(source)
        raise


@contextmanager
def _workspace(parent: Path, goal: Path) -> Iterator[Path]:
    """Yields a hidden folder on the goal's file system, since only there is a move atomic."""
    missing = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    workspace = parent / f".gllm_ext-{secrets.token_hex(8)}"
    try:
        workspace.mkdir(parents=True)
        yield workspace
    except OSError as error:
        if error.errno is None or not str(error.filename or workspace).startswith(str(workspace)):
            raise
        # The temporary name would mean nothing to the user.
        raise OSError(error.errno, error.strerror, str(goal)) from error
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
        for folder in missing:
            with suppress(OSError):  # After a success they are not empty.
                folder.rmdir()


def _sync(path: Path) -> None:
    """Some file systems report a full disk only now, and a crash must not find the name ahead of the data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
