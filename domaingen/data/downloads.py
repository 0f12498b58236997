"""Fetches a benchmark without leaving anything partial."""

import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from domaingen.errors import UserError, note
from domaingen.storage import exclusive


@dataclass(frozen=True)
class Download:
    folders: tuple[str, ...]  # under --data-dir: where a download goes, then other projects' names for it
    layout: str
    urls: tuple[str, ...] = ()  # of archives, tried in turn
    torchvision: str = ""  # or the class that downloads it

    def find(self, data_dir: Path) -> Path | None:
        """The benchmark's folder, if the user has it."""
        return next((path for name in self.folders if (path := data_dir / name).is_dir() and any(path.iterdir())), None)


def drive(*ids: str) -> tuple[str, ...]:
    return tuple(f"https://drive.google.com/uc?id={file_id}" for file_id in ids)


def fetch(name: str, download: Download, data_dir: Path) -> Path:
    """The benchmark's folder, downloaded first if it is missing."""
    if found := download.find(data_dir):
        return found
    with exclusive(data_dir):
        if found := download.find(data_dir):  # another process has fetched it meanwhile
            return found
        staging = data_dir / f".{name}.download"
        try:
            if download.torchvision:
                return _fetch_torchvision(download, staging, data_dir)
            return _fetch_archive(name, download, staging, data_dir)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _fetch_torchvision(download: Download, staging: Path, data_dir: Path) -> Path:
    import torchvision

    loader, folder, content = download.torchvision, download.folders[0], download.layout
    try:
        getattr(torchvision.datasets, loader)(_emptied(staging), download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(f"could not download {loader}: {error}\nPut {content} in {data_dir / folder}.") from error
    (data_dir / folder).parent.mkdir(exist_ok=True)
    return (staging / folder).replace(data_dir / folder)


def _fetch_archive(name: str, download: Download, staging: Path, data_dir: Path) -> Path:
    import gdown

    destination, failures = data_dir / download.folders[0], []
    for url in download.urls:
        note(f"downloading {name} from {url}")
        archive, unpacked = _emptied(staging) / "archive", staging / "unpacked"
        try:
            gdown.download(url, str(archive), use_cookies=False)
            if zipfile.is_zipfile(archive):
                shutil.unpack_archive(archive, unpacked, "zip")
            elif tarfile.is_tarfile(archive):
                shutil.unpack_archive(archive, unpacked, "tar", filter="data")
            else:
                raise UserError("the reply is not a whole zip or tar archive (Drive sends a web page when over quota)")
            top = [path for path in unpacked.iterdir() if not path.name.startswith((".", "__MACOSX"))]
            return (top[0] if len(top) == 1 and top[0].is_dir() else unpacked).replace(destination)
        except Exception as error:  # the network, gdown and each archive format have their own kinds
            failures.append(f"\n  {url}: {' '.join(str(error).split())}")
    cause = f"could not be downloaded:{''.join(failures)}\n" if failures else "has no public download. "
    raise UserError(
        f"{name} is not in {data_dir} and {cause}"
        f"Get it by hand and unpack it as {destination}/{download.layout}, or point --data-dir at a copy."
    )


@cache
def open_torchvision(loader: str, root: Path, folder: Path) -> Any:
    import torchvision

    try:
        return getattr(torchvision.datasets, loader)(root)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(f"{folder} is incomplete or damaged ({error}). Delete it to download it again.") from error
