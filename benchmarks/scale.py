"""Time and peak memory against the number of images, on folders of random JPEGs.

python -m benchmarks.scale [--images 10000 100000] [--csv FILE]
"""

import io
import random
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.measure import python
from domaingen.cli import command_parser
from domaingen.reports.tables import as_text
from domaingen.storage import write_csv

SIDE, DOMAINS, CLASSES = 64, 4, 10


def write_images(root: Path, count: int) -> None:
    rng = random.Random(0)
    for i in range(count):
        folder, encoded = root / f"d{i % DOMAINS}" / f"c{i // DOMAINS % CLASSES}", io.BytesIO()
        folder.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize((SIDE, SIDE)).save(encoded, "JPEG")
        (folder / f"{i}.jpg").write_bytes(encoded.getvalue())


def main() -> None:
    parser = command_parser(__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--csv", type=Path)
    arguments, rows = parser.parse_args(), []
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as name:
            data, places = Path(name, "images"), ("--cache-dir", Path(name, "cache"), "--out", Path(name, "runs"))
            write_images(data, count)
            train = ("train_baselines.py", "--method", "mlp", "--dataset", data, "--target", "d0", "--image-size", SIDE)
            measured = {"decode and one epoch": python(*train, "--epochs", 1, *places)}
            measured["one epoch, warm cache"] = warm = python(*train, "--epochs", 1, "--seed", 1, *places)
            measured["predict"] = python("predict.py", warm.folder, data)
            measured["check"] = python("datasets.py", "check", data, *places)
        for job, it in measured.items():
            figures = {
                "seconds": f"{it.seconds:.1f}",
                "private_gb": f"{it.private_gb:.2f}",
                "peak_gb": f"{it.peak_gb:.2f}",
            }
            rows.append({"job": job, "images": str(count), **figures})
    print(as_text([list(rows[0]), *(list(row.values()) for row in rows)]))
    if arguments.csv:
        write_csv(arguments.csv, rows)


if __name__ == "__main__":
    main()
