"""The benchmarks, and users' folders and tables, as named domains.

python datasets.py check DATASET    counts, class gaps, unreadable files, leaks, a contact sheet
python datasets.py download NAME    fetch a benchmark into --data-dir

Benchmarks: demo, digits_dg, rotated_mnist, rotated_cifar10, pacs, vlcs, vlcs_decaf, office_home, terra_incognita,
domain_net
"""

from domaingen.cli import add_options, command_parser
from domaingen.options import CHECK_OPTIONS, Options

if __name__ == "__main__":  # ahead of the slow imports, so that --help answers at once
    parser = command_parser(__doc__)
    parser.add_argument("action", choices=("check", "download"))
    parser.add_argument("dataset", help="Use this benchmark, folder or table.")
    parser.add_argument("--url", help="Download this zip or tar archive instead of the usual one.")
    for name in CHECK_OPTIONS:
        add_options(parser, [name], default=getattr(Options, name))
    arguments = parser.parse_args()

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from domaingen.data.cache import cached
from domaingen.data.domains import OWN_COPY, Benchmark, Dataset, hash_rows, image_folder, in_memory, of_files
from domaingen.data.downloads import Download, drive, fetch, open_torchvision
from domaingen.data.folders import fold, is_table, normal
from domaingen.data.images import Decoded, Preprocessing, typical_side
from domaingen.data.layout import scan
from domaingen.data.synthetic import ANGLES, DEMO_DOMAINS, DEMO_SIDE, demo_domains, rotated_domains
from domaingen.data.table import read_images
from domaingen.errors import UserError, clear_errors
from domaingen.options import Flags
from domaingen.storage import column_name, digest, file_digest

DECAF_FILES = ("Caltech101", "LabelMe", "SUN09", "VOC2007")
MNIST_PER_CLASS = 100
CIFAR_PER_CLASS = 500


def read_demo(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    domains = {name: in_memory(name, *data) for name, data in demo_domains().items()}
    return Dataset(benchmark.name, benchmark, domains, DEMO_SIDE)


def read_decaf(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    from scipy.io import loadmat

    domains = {}
    for stem in DECAF_FILES:
        path = root / f"{stem}.mat"
        name = benchmark.aliases.get(fold(stem), fold(stem))
        try:
            table = loadmat(str(path))["data"]
            features = table[:, :4096].astype(np.float32)
            labels = table[:, 4096].astype(int)
        except Exception as error:  # SciPy raises many kinds
            expected = "a MATLAB file whose 'data' has 4,096 features and a label per row"
            raise UserError(f"cannot read {path} ({error}). Expected {expected}.") from error
        domains[name] = in_memory(name, features, labels)
    return Dataset(benchmark.name, benchmark, dict(sorted(domains.items())), side=1)


def read_mnist(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    mnist = open_torchvision("MNIST", root.parents[1], root)
    return rotated_arrays(
        benchmark, mnist.data.numpy()[:, None], mnist.targets.numpy().astype(str), MNIST_PER_CLASS, seed
    )


def read_cifar10(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    cifar = open_torchvision("CIFAR10", root.parent, root)
    classes = np.array(cifar.classes)[cifar.targets]
    return rotated_arrays(benchmark, cifar.data.transpose(0, 3, 1, 2), classes, CIFAR_PER_CLASS, seed)


def rotated_arrays(benchmark: Benchmark, images: np.ndarray, classes: np.ndarray, per_class: int, seed: int) -> Dataset:
    origin = hashlib.sha256(images.tobytes() + classes.tobytes()).hexdigest()[:16]
    side = images.shape[-1]
    return rotated_domains(benchmark, classes, per_class, seed, origin, side, lambda rows, *_: hash_rows(images[rows]))


def rotated_folder(benchmark: Benchmark, root: Path, seed: int) -> Dataset:
    images = scan(root, depth=1)
    paths = [image.path for image in images]
    classes = np.array([image.folders[0] for image in images])
    side = typical_side(paths)

    def base(rows: np.ndarray, preprocessing: Preprocessing, cache_dir: Path) -> Decoded:
        whole = cached(
            paths, str(root.resolve()), replace(preprocessing, size=min(preprocessing.size, side)), cache_dir
        )
        if whole.errors:
            listed = "".join(f"\n  {paths[row]}: {reason}" for row, reason in whole.errors.items())
            raise UserError(f"remove or replace the unreadable image(s):{listed}")
        return whole.take(rows)

    origin = digest([(image.folders[0], file_digest(Path(image.path))) for image in images])
    return rotated_domains(benchmark, classes, CIFAR_PER_CLASS, seed, origin, side, base)


OWN = Benchmark("", image_folder, traits=("own",))
ROTATED = Benchmark("", rotated_folder, tuple(map(str, ANGLES)), {f"m{a}": str(a) for a in ANGLES}, traits=("rotated",))
VLCS = Benchmark(
    "vlcs",
    image_folder,
    ("caltech", "labelme", "pascal", "sun"),
    aliases={"caltech101": "caltech", "voc2007": "pascal", "sun09": "sun"},
    download=Download(
        ("VLCS", "vlcs"),
        "{CALTECH,LABELME,PASCAL,SUN}/{train,crossval,test}/{class}/images (or DomainBed's layout)",
        drive("1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd", "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8"),
    ),
    traits=("photos",),
    backbone="alexnet",
    val_fraction=0.3,
    tests_on_val=True,
    has_cut_jpegs=True,
)
# DomainBed has three more sets. It assembles two of them itself, and reads cut-off JPEGs as far as they go.
from_domainbed = partial(Benchmark, read=image_folder, traits=("photos",), backbone="resnet50", has_cut_jpegs=True)
DOMAINBED_SCRIPT = "the script domainbed/scripts/download.py of github.com/facebookresearch/DomainBed"

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("demo", read_demo, DEMO_DOMAINS, traits=("quick", "own_size")),
        Benchmark(
            "digits_dg",
            image_folder,
            ("mnist", "mnist_m", "svhn", "syn"),
            download=Download(
                ("digits_dg",),
                "{mnist,mnist_m,svhn,syn}/{train,val}/{class}/images",
                drive("15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7"),
            ),
        ),
        replace(
            ROTATED,
            name="rotated_mnist",
            read=read_mnist,
            backbone="wide_cnn",
            traits=("rotated", "own_size"),
            download=Download(("MNIST/raw",), "the four unzipped IDX files", torchvision="MNIST"),
        ),
        replace(
            ROTATED,
            name="rotated_cifar10",
            read=read_cifar10,
            backbone="alexnet",
            download=Download(("cifar-10-batches-py",), "the files of cifar-10-python.tar.gz", torchvision="CIFAR10"),
        ),
        Benchmark(
            "pacs",
            image_folder,
            ("art_painting", "cartoon", "photo", "sketch"),
            download=Download(
                ("pacs", "PACS", "kfold"),
                "{art_painting,cartoon,photo,sketch}/{class}/images (or Dassl's layout)",
                drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE", "1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd"),
            ),
            traits=("photos",),
            backbone="resnet18",
            val_fraction=0.1,
            known_unreadable=("sketch/dog/n02103406_4068-1.png",),  # in Dassl's copy
        ),
        VLCS,
        replace(
            VLCS,
            name="vlcs_decaf",
            read=read_decaf,
            traits=("features",),
            backbone="mlp",
            download=Download(("vlcs_decaf",), "{VOC2007,LabelMe,Caltech101,SUN09}.mat"),
        ),
        from_domainbed(
            "office_home",
            domains=("art", "clipart", "product", "real_world"),
            aliases={"real world": "real_world", "realworld": "real_world"},
            download=Download(
                ("office_home", "OfficeHomeDataset_10072016"),
                "{Art,Clipart,Product,Real World}/{class}/images",
                drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC"),
            ),
        ),
        from_domainbed(
            "terra_incognita",
            domains=("location_100", "location_38", "location_43", "location_46"),
            aliases={f"l{number}": f"location_{number}" for number in (100, 38, 43, 46)},
            download=Download(("terra_incognita",), "location_{38,43,46,100}/{class}/images", made_by=DOMAINBED_SCRIPT),
        ),
        from_domainbed(
            "domain_net",
            domains=("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
            download=Download(
                ("domain_net",),
                "{clipart,infograph,painting,quickdraw,real,sketch}/{class}/images",
                made_by=DOMAINBED_SCRIPT,
            ),
        ),
    )
}


def fetched(benchmark: Benchmark, data_dir: Path, url: str | None = None) -> Path:
    """Its folder. If it is missing it is downloaded, and kept only if it has the benchmark's domains."""

    def verify(folder: Path) -> None:
        found = benchmark.read(benchmark, folder, 0).domains
        missing = set(benchmark.domains) - set(found)
        if missing:
            raise UserError(f"the archive lacks the domain(s) {', '.join(sorted(missing))}")

    download = benchmark.download
    if not download:
        return data_dir
    return fetch(benchmark.name, replace(download, urls=(url,)) if url else download, data_dir, verify)


def open_dataset(flags: Flags) -> Dataset:
    """Lists the benchmark, folder or table of --dataset."""
    name = flags["dataset"]
    data_dir = flags.get("data_dir", Options.data_dir)
    seed = flags.get("seed", Options.seed)
    benchmark = BENCHMARKS.get(name)
    if benchmark:
        return benchmark.read(benchmark, fetched(benchmark, data_dir), seed)
    per_domain = flags.get("groups_per_domain", False)
    given = name.removeprefix("rotated:")
    path = Path(given).expanduser()
    if not path.exists():
        path = data_dir / given
    if given == name and is_table(path) and path.is_file():
        dataset = of_files(own_images(path.stem), read_images(path, flags), path)
        return dataset.with_groups(column_name(flags.get("group_column", Options.group_column)), per_domain)
    if not (given and path.is_dir()):
        raise UserError(
            f"--dataset: '{given}' is not a folder, a .csv or .jsonl table, or one of: {', '.join(BENCHMARKS)}"
        )
    title = normal(path.resolve().name)
    benchmark = own_images(title) if given == name else replace(ROTATED, name=f"rotated_{title}")
    return benchmark.read(benchmark, path, seed).with_groups("subfolders", per_domain)


def own_images(title: str) -> Benchmark:
    """A benchmark that is opened by its path follows other rules, so its runs and tables get another name."""
    return replace(OWN, name=normal(title) + (OWN_COPY if title in BENCHMARKS else ""))


def is_missing(name: str, data_dir: Path) -> bool:
    """Whether opening it would start a download."""
    download = BENCHMARKS.get(name, OWN).download
    return bool(download and not download.find(data_dir))


def download_benchmark(name: str, data_dir: Path, url: str | None) -> str:
    if name not in BENCHMARKS:
        raise UserError(f"'{name}' is not a benchmark. Choose from: {', '.join(BENCHMARKS)}")
    download = BENCHMARKS[name].download
    if not download:
        return f"{name} is built in: there is nothing to download"
    if url and download.torchvision:
        raise UserError(f"--url is for archives of images; torchvision downloads {name}")
    return f"{name} is in {fetched(BENCHMARKS[name], data_dir, url)}"


if __name__ == "__main__":
    with clear_errors():
        if arguments.action == "download":
            print(download_benchmark(arguments.dataset, arguments.data_dir, arguments.url))
        else:
            from domaingen.reports.inspection import check  # slow to import

            check(open_dataset(vars(arguments)), Options(**{name: getattr(arguments, name) for name in CHECK_OPTIONS}))
