"""Fetches a benchmark without leaving anything partial."""

import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from stat import S_ISLNK
from typing import Any

from domaingen.errors import UserError, note
from domaingen.storage import exclusive

STALL_SECONDS = 30
MAX_EXPANSION = 20  # images hardly compress, so an archive that unpacks to more times its size holds something else


@dataclass(frozen=True)
class Download:
    folders: tuple[str, ...]  # under --data-dir: where a download goes, then other projects' names for it
    layout: str
    urls: tuple[str, ...] = ()  # of archives, tried in turn
    torchvision: str = ""  # or the class that downloads it
    made_by: str = ""  # or what a user must run to get it

    def find(self, data_dir: Path) -> Path | None:
        """The benchmark's folder, if the user has it."""
        for name in self.folders:
            folder = data_dir / name
            if folder.is_dir() and any(folder.iterdir()):
                return folder
        return None


def drive(*ids: str) -> tuple[str, ...]:
    return tuple(f"https://drive.google.com/uc?id={file_id}" for file_id in ids)


def fetch(name: str, download: Download, data_dir: Path, verify: Callable[[Path], None]) -> Path:
    """The benchmark's folder, downloaded first if it is missing. `verify` raises if an archive holds something else."""
    found = download.find(data_dir)
    if found:
        return found
    with exclusive(data_dir):
        found = download.find(data_dir)
        if found:  # another process has fetched it meanwhile
            return found
        staging = data_dir / f".{name}.download"
        try:
            if download.torchvision:
                return _fetch_torchvision(download, staging, data_dir)
            return _fetch_archive(name, download, staging, data_dir, verify)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _fetch_torchvision(download: Download, staging: Path, data_dir: Path) -> Path:
    import torchvision

    loader = download.torchvision
    folder = download.folders[0]
    content = download.layout
    try:
        getattr(torchvision.datasets, loader)(_emptied(staging), download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(f"could not download {loader}: {error}\nPut {content} in {data_dir / folder}.") from error
    (data_dir / folder).parent.mkdir(exist_ok=True)
    return (staging / folder).replace(data_dir / folder)


def _unpack(archive: Path, folder: Path) -> None:
    """Plain files only, within `folder` and within reason."""
    room = MAX_EXPANSION * archive.stat().st_size
    for name, is_plain, content in _members(archive):
        path = (folder / name).resolve()
        if not is_plain or not path.is_relative_to(folder.resolve()):
            raise UserError(f"the archive holds a link, or a path that leaves it: {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with content() as source, path.open("wb") as file:
            for block in iter(partial(source.read, 1 << 20), b""):
                room -= len(block)
                if room < 0:
                    raise UserError(f"the archive unpacks to over {MAX_EXPANSION} times its size")
                file.write(block)


def _members(archive: Path) -> Iterator[tuple[str, bool, Callable[[], Any]]]:
    """For all but folders: the name, whether it is a plain file, and what opens it."""
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, not S_ISLNK(entry.external_attr >> 16), partial(zipped.open, entry)
    elif tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            yield from ((it.name, it.isfile(), partial(tar.extractfile, it)) for it in tar if not it.isdir())
    else:
        raise UserError("the reply is not a whole zip or tar archive (Drive sends a web page when over quota)")


def _download(url: str, archive: Path) -> None:
    """Gives up on a server that stalls. The gdown that Colab has takes no timeout, so a thread is watched instead."""
    import gdown  # slow to import

    pool = ThreadPool(1)  # its thread does not keep the process from ending
    download = pool.apply_async(
        gdown.download, (url, str(archive)), {"use_cookies": False, "quiet": not sys.stderr.isatty()}
    )
    pool.close()
    received = 0
    while True:
        download.wait(STALL_SECONDS)
        if download.ready():
            download.get()
            return
        before = received
        received = sum(path.stat().st_size for path in archive.parent.iterdir())
        if received == before:
            raise UserError(f"the server sent nothing for {STALL_SECONDS} seconds")


def _fetch_archive(
    name: str, download: Download, staging: Path, data_dir: Path, verify: Callable[[Path], None]
) -> Path:
    destination = data_dir / download.folders[0]
    failures = []
    for url in download.urls:
        note(f"downloading {name} from {url}")
        archive = _emptied(staging) / "archive"
        unpacked = staging / "unpacked"
        try:
            _download(url, archive)
            _unpack(archive, unpacked)
            top = [path for path in unpacked.iterdir() if not path.name.startswith((".", "__MACOSX"))]
            content = top[0] if len(top) == 1 and top[0].is_dir() else unpacked
            verify(content)
            return content.replace(destination)
        except Exception as error:  # the network, gdown and each archive format have their own kinds
            failures.append(f"\n  {url}: {' '.join(str(error).split())}")
    cause = f"could not be downloaded:{''.join(failures)}\n" if failures else "has no public download. "
    how = f"with {download.made_by}," if download.made_by else "by hand"
    raise UserError(
        f"{name} is not in {data_dir} and {cause}"
        f"Get it {how} and unpack it as {destination}/{download.layout}, or point --data-dir at a copy."
    )


@cache
def open_torchvision(loader: str, root: Path, folder: Path) -> Any:
    import torchvision

    try:
        return getattr(torchvision.datasets, loader)(root)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(f"{folder} is incomplete or damaged ({error}). Delete it to download it again.") from error
