"""Where each benchmark comes from, and fetching it without leaving anything partial."""

import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from messages import UserError, note
from storage import exclusive


@dataclass(frozen=True)
class Benchmark:
    folders: tuple[str, ...]  # under --data-dir: where a download goes, then other projects' names for it
    layout: str
    urls: tuple[str, ...] = ()  # tried in turn


def _drive(*ids: str) -> tuple[str, ...]:
    return tuple(f"https://drive.google.com/uc?id={file_id}" for file_id in ids)


ARCHIVES = {
    "pacs": Benchmark(
        ("pacs", "PACS", "kfold"),
        "{art_painting,cartoon,photo,sketch}/{class}/images (Dassl's images/ and splits/ work too)",
        _drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE", "1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd"),
    ),
    "digits_dg": Benchmark(
        ("digits_dg",),
        "{mnist,mnist_m,svhn,syn}/{train,val}/{class}/images",
        _drive("15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7"),
    ),
    "vlcs": Benchmark(
        ("VLCS", "vlcs"),
        "{CALTECH,LABELME,PASCAL,SUN}/{train,crossval,test}/{class}/images (DomainBed's layout works too)",
        _drive("1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd", "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8"),
    ),
    "vlcs_decaf": Benchmark(("vlcs_decaf",), "{VOC2007,LabelMe,Caltech101,SUN09}.mat"),
}
TORCHVISION = {
    "rotated_mnist": ("MNIST", "MNIST/raw", "the four unzipped IDX files, such as train-images-idx3-ubyte"),
    "rotated_cifar10": ("CIFAR10", "cifar-10-batches-py", "the files of cifar-10-python.tar.gz, such as data_batch_1"),
}


def find(name: str, data_dir: Path) -> Path | None:
    """The benchmark's folder, if the user has it."""
    folders = ARCHIVES[name].folders if name in ARCHIVES else TORCHVISION[name][1:2]
    return next((path for folder in folders if (path := data_dir / folder).is_dir() and any(path.iterdir())), None)


def fetch(name: str, data_dir: Path, url: str | None = None) -> Path:
    """The benchmark's folder, downloaded first if it is missing."""
    if found := find(name, data_dir):
        return found
    with exclusive(data_dir):
        if found := find(name, data_dir):  # another process has fetched it meanwhile
            return found
        staging = data_dir / f".{name}.download"
        try:
            if name in TORCHVISION:
                return _fetch_torchvision(name, staging, data_dir)
            return _fetch_archive(name, (url,) if url else ARCHIVES[name].urls, staging, data_dir)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def download(name: str, data_dir: Path, url: str | None) -> str:
    """The `download` command."""
    if name == "demo":
        return "demo is built in: there is nothing to download"
    if name not in (*ARCHIVES, *TORCHVISION):
        raise UserError(f"'{name}' is not a benchmark. Choose from: {', '.join((*ARCHIVES, *TORCHVISION))}")
    if url and name in TORCHVISION:
        raise UserError(f"--url is for {', '.join(ARCHIVES)}; torchvision downloads {name}")
    return f"{name} is in {fetch(name, data_dir, url)}"


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _fetch_torchvision(name: str, staging: Path, data_dir: Path) -> Path:
    import torchvision

    loader, folder, content = TORCHVISION[name]
    try:
        getattr(torchvision.datasets, loader)(_emptied(staging), download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(f"could not download {loader}: {error}\nPut {content} in {data_dir / folder}.") from error
    (data_dir / folder).parent.mkdir(exist_ok=True)
    return (staging / folder).replace(data_dir / folder)


def _fetch_archive(name: str, urls: tuple[str, ...], staging: Path, data_dir: Path) -> Path:
    import gdown

    destination, failures = data_dir / ARCHIVES[name].folders[0], []
    for url in urls:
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
    cause = f"could not be downloaded:{''.join(failures)}\n" if urls else "has no public download. "
    raise UserError(
        f"{name} is not in {data_dir} and {cause}"
        f"Get it by hand and unpack it as {destination}/{ARCHIVES[name].layout}, or point --data-dir at a copy."
    )
