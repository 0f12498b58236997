"""Time and peak memory against the number of images, on folders of random JPEGs.

python -m benchmarks.scale [--images 10000 100000] [--csv FILE]
"""

import io
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import python
from datasets import open_dataset
from domaingen.cli import command_parser
from domaingen.data import leaks
from domaingen.data.tasks import load_task
from domaingen.options import Options
from domaingen.reports.tables import as_text
from domaingen.storage import write_csv

SIDE = 64
DOMAINS = 4
CLASSES = 10


def write_images(root: Path, count: int) -> None:
    rng = random.Random(0)
    for i in range(count):
        folder = root / f"d{i % DOMAINS}" / f"c{i // DOMAINS % CLASSES}"
        encoded = io.BytesIO()
        folder.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize((SIDE, SIDE)).save(encoded, "JPEG")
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


def main() -> None:
    parser = command_parser(__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--csv", type=Path)
    arguments = parser.parse_args()
    rows = []
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as name:
            data = Path(name, "images")
            places = ("--cache-dir", Path(name, "cache"), "--out", Path(name, "runs"))
            write_images(data, count)
            train = ("train_baselines.py", "--method", "mlp", "--dataset", data, "--target", "d0", "--image-size", SIDE)
            measured = {"decode and one epoch": python(*train, "--epochs", 1, *places)}
            measured["one epoch, warm cache"] = warm = python(*train, "--epochs", 1, "--seed", 1, *places)
            measured["predict"] = python("predict.py", warm.folder, data)
            measured["check"] = python("datasets.py", "check", data, *places)
            write_fixed_camera(Path(name, "camera"), count)
            guard = time_the_guard(Path(name, "camera"), Path(name, "cache"))
        for job, it in measured.items():
            figures = {
                "seconds": f"{it.seconds:.1f}",
                "private_gb": f"{it.private_gb:.2f}",
                "peak_gb": f"{it.peak_gb:.2f}",
            }
            rows.append({"job": job, "images": str(count), **figures})
        for job, seconds in guard.items():
            rows.append(
                {"job": job, "images": str(count), "seconds": f"{seconds:.1f}", "private_gb": "", "peak_gb": ""}
            )
    print(as_text([list(rows[0]), *(list(row.values()) for row in rows)]))
    if arguments.csv:
        write_csv(arguments.csv, rows)


if __name__ == "__main__":
    main()
