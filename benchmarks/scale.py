"""Time and peak memory against the number of images, on folders of random JPEGs.

python -m benchmarks.scale [--images 10000 100000] [--domain-net] [--csv FILE]
"""

import io
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import Measured, python
from datasets import BENCHMARKS, open_dataset
from domaingen.cli import command_parser
from domaingen.data import leaks
from domaingen.data.tasks import load_task
from domaingen.options import Options
from domaingen.reports.published import DOMAINBED_ERM
from domaingen.reports.tables import as_text
from domaingen.storage import write_csv

SIDE = 64
DOMAINS = 4


Row = dict[str, str]


def write_images(
    root: Path, count: int, domains: Sequence[str] = ("d0", "d1", "d2", "d3"), classes: int = 10, side: int = SIDE
) -> None:
    rng = random.Random(0)
    for i in range(count):
        folder = root / domains[i % len(domains)] / f"c{i // len(domains) % classes}"
        encoded = io.BytesIO()
        folder.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize((side, side)).save(encoded, "JPEG")
        (folder / f"{i}.jpg").write_bytes(encoded.getvalue())


def write_fixed_camera(root: Path, count: int) -> None:
    """Shots of one scene that differ by their noise and a scratch. These are the hardest to search for copies."""
    rng = np.random.default_rng(0)
    scene = np.array(Image.frombytes("RGB", (8, 8), rng.bytes(192)).resize((SIDE, SIDE)))
    for i in range(count):
        is_scratched = i // DOMAINS % 2
        shot = scene + rng.normal(0, 3, scene.shape)
        top, left = rng.integers(SIDE - 8, size=2)
        shot[top, left : left + 8 * is_scratched] = 0
        folder = root / f"d{i % DOMAINS}" / ("good", "scratched")[is_scratched]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(shot.clip(0, 255).astype(np.uint8)).save(folder / f"{i}.jpg", quality=92)


def time_the_guard(data: Path, cache_dir: Path) -> dict[str, float]:
    """Seconds to split the decoded images, for a first seed and then for another."""
    dataset = open_dataset({"dataset": str(data)})
    for domain in dataset.domains.values():
        domain.load(leaks.PREPROCESSING, cache_dir)
    seconds = {}
    for seed, job in enumerate(("leak guard, fixed camera", "the same for another seed")):
        start = time.perf_counter()
        load_task(dataset, Options(target="d0", seed=seed, cache_dir=cache_dir))
        seconds[job] = time.perf_counter() - start
    return seconds


def row_of(job: str, count: int, measured: Measured) -> Row:
    figures = {"seconds": f"{measured.seconds:.1f}", "private_gb": f"{measured.private_gb:.2f}"}
    return {"job": job, "images": str(count), **figures, "peak_gb": f"{measured.peak_gb:.2f}"}


def own_images(scratch: Path, count: int) -> Iterator[Row]:
    data = scratch / "images"
    places = ("--cache-dir", scratch / "cache", "--out", scratch / "runs")
    write_images(data, count)
    train = ("train_baselines.py", "--method", "mlp", "--dataset", data, "--target", "d0", "--image-size", SIDE)
    yield row_of("decode and one epoch", count, python(*train, "--epochs", 1, *places))
    warm = python(*train, "--epochs", 1, "--seed", 1, *places)
    yield row_of("one epoch, warm cache", count, warm)
    yield row_of("predict", count, python("predict.py", warm.folder, data))
    yield row_of("check", count, python("datasets.py", "check", data, *places))
    write_fixed_camera(scratch / "camera", count)
    for job, seconds in time_the_guard(scratch / "camera", scratch / "cache").items():
        yield {"job": job, "images": str(count), "seconds": f"{seconds:.1f}", "private_gb": "", "peak_gb": ""}


def domain_net(scratch: Path) -> Iterator[Row]:
    """As many tiny files as DomainNet has, in its layout. The run's network is tiny too, so that start-up is all."""
    count = DOMAINBED_ERM["domain_net"].images
    write_images(scratch / "domain_net", count, BENCHMARKS["domain_net"].domains, classes=345, side=8)
    places = ("--data-dir", scratch, "--cache-dir", scratch / "cache", "--out", scratch / "runs")
    yield row_of("DomainNet, listing", count, python("sweep.py", "domainbed", "--dry-run", *places))
    train = ("train_baselines.py", "--method", "deepall", "--dataset", "domain_net", "--target", "real")
    tiny = ("--recipe", "domainbed", "--backbone", "mlp", "--image-size", 8, "--steps", 1)
    yield row_of("DomainNet, decode and one step", count, python(*train, *tiny, *places))
    yield row_of("DomainNet, one step, warm cache", count, python(*train, *tiny, "--seed", 1, *places))


def main() -> None:
    parser = command_parser(__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--domain-net", action="store_true", help="Also time a made tree of DomainNet's size.")
    parser.add_argument("--csv", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as scratch:
            rows += own_images(Path(scratch), count)
    if arguments.domain_net:
        with tempfile.TemporaryDirectory() as scratch:
            rows += domain_net(Path(scratch))
    print(as_text([list(rows[0]), *(list(row.values()) for row in rows)]))
    if arguments.csv:
        write_csv(arguments.csv, rows)


if __name__ == "__main__":
    main()
