"""Times each job through the public commands, beside the released code's way and the strongest plain one.

python -m benchmarks.speed [--data-dir data] [--jobs resnet18 cnn ...] [--csv FILE]

Run it on an idle machine. It uses the GPU if there is one, and downloads PACS and MNIST if they are missing.
"""

import shutil
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from benchmarks.measure import Measured, python
from domaingen.cli import add_options, command_parser
from domaingen.options import Options
from domaingen.storage import read_table, write_csv

Row = dict[str, Any]
JOBS = (
    "resnet18",
    "resnet50",
    "erm",
    "cnn",
    "disent",
    "svm",
    "adaboost",
    "predict",
    "vit",
    "check",
    "sweep",
    "choosing",
)
COLUMNS = ("seconds", "released", "plain", "times_released", "times_plain", "gb")
PACS_SOURCES = ("--dataset", "pacs", "--target", "none", "--sources", "art_painting", "cartoon", "sketch")
DEEPALL = ("train_baselines.py", "--method", "deepall")
VITS = {"DINOv2-S": ("vit_small_patch14_dinov2.lvd142m",) * 2, "SigLIP 2": ("siglip2", "vit_base_patch16_siglip_224")}


def seconds_per_step(run: Measured) -> float:
    """After the first step, as the baselines count; batches and augmentation included."""
    timing = run.read("timing.json")
    return timing["seconds"]["other_steps"] / (timing["steps"] - 1)


def released(*arguments: object) -> Row:
    return {"released": python("-m", "benchmarks.released", *arguments).json()["seconds"]}


def plain(*arguments: object) -> Row:
    """Its own timing where it gives one, and else the whole command's."""
    measured = python("-m", "benchmarks.plain", *arguments)
    return {"plain": measured.json().get("seconds", measured.seconds)}


def whole(job: str, run: Measured) -> Row:
    return {"job": job, "seconds": run.seconds, "gb": run.peak_gb}


class Bench:
    def __init__(self, data: Path, scratch: Path) -> None:
        self.data = data
        self.scratch = scratch
        self.on_gpu = python("-c", "import torch; print(int(torch.cuda.is_available()))").json()

    def downloaded(self, name: str) -> Path:
        return Path(
            python("datasets.py", "download", name, "--data-dir", self.data).output.partition(" is in ")[2][:-1]
        )

    @cached_property
    def pacs(self) -> Path:
        return next(self.downloaded("pacs").rglob("art_painting")).parent

    @cached_property
    def digits(self) -> Path:
        """Digits-DG's layout and size, from MNIST in four colour schemes."""
        raw = self.downloaded("rotated_mnist")
        root = self.scratch / "digits"
        pixels, labels = ((raw / f"train-{name}-ubyte").read_bytes() for name in ("images-idx3", "labels-idx1"))
        for i, label in enumerate(labels[8 : 8 + 24_000]):
            folder = root / "abcd"[i % 4] / ("train" if i // 4 % 5 else "val") / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            digit = Image.frombytes("L", (28, 28), pixels[16 + 784 * i : 800 + 784 * i]).resize((32, 32))
            ImageOps.colorize(digit, ("black", "navy", "maroon", "teal")[i % 4], "white").save(folder / f"{i}.jpg")
        return root

    def photos(self, per_class: int) -> Path:
        """Some of PACS's photo domain, as class folders."""
        root = self.scratch / f"photos{per_class}"
        for folder in (self.pacs / "photo").iterdir():
            (root / folder.name).mkdir(parents=True, exist_ok=True)
            for path in sorted(folder.iterdir())[:per_class]:
                shutil.copy(path, root / folder.name)
        return root

    def train(self, *words: object, cache: str = "cache", out: str = "") -> Measured:
        folder = self.scratch / out if out else tempfile.mkdtemp(dir=self.scratch)
        return python(*words, "--data-dir", self.data, "--out", folder, "--cache-dir", self.scratch / cache)

    def resnet(self, backbone: str) -> Iterator[Row]:
        steps = 12 if backbone == "resnet18" else 5  # the first few still ask the kernel for memory
        length = ("--steps", 300) if self.on_gpu else ("--steps", steps, "--max-images", 200)
        run = self.train("train_er.py", *PACS_SOURCES, "--backbone", backbone, "--weights", "none", *length)
        row = {"job": f"ER step, {backbone}", "seconds": seconds_per_step(run), "gb": run.peak_gb}
        row |= released("er-resnet", self.pacs, "--backbone", backbone, "--repeats", 100 if self.on_gpu else 1)
        yield row | plain("er_resnet", self.pacs, backbone)

    def erm(self) -> Iterator[Row]:
        length = ("--steps", 300) if self.on_gpu else ("--steps", 8, "--max-images", 100)
        baseline = released("erm", self.pacs)
        for precision in ("auto", "fp32"):
            run = self.train(*DEEPALL, *PACS_SOURCES, "--recipe", "domainbed", "--precision", precision, *length)
            used = run.read("result.json")["config"]["precision"]
            job = f"DomainBed's ERM step, {used}"
            yield {"job": job, "seconds": seconds_per_step(run), "gb": run.peak_gb} | baseline
            if used == "fp32":  # on hardware without bf16, that is what `auto` takes
                break

    def cnn(self) -> Iterator[Row]:
        flags = ("--dataset", "rotated_mnist", "--target", 0, "--backbone", "cnn")
        run = self.train("train_er.py", *flags, "--steps", 3000 if self.on_gpu else 300)
        row = {"job": "ER step, cnn", "seconds": seconds_per_step(run), "gb": run.peak_gb}
        yield row | released("er-cnn", self.data, "--repeats", 100) | plain("er_cnn", self.data)

    def disent(self) -> Iterator[Row]:
        epochs = 200 if self.on_gpu else 50
        run = self.train("train_disent.py", "--dataset", self.digits, "--target", "d", "--epochs", epochs)
        timing = run.read("timing.json")
        spent = seconds_per_step(run) * timing["steps"] + sum(map(timing["seconds"].get, ("validation", "checkpoints")))
        row = {"job": "DisEnt epoch", "seconds": spent / epochs, "gb": run.peak_gb}
        yield row | released("disent", self.digits, "--repeats", 6) | plain("disent", self.digits)

    def svm(self) -> Iterator[Row]:
        run = self.train(
            "train_baselines.py", "--method", "svm", "--dataset", self.digits, "--target", "d", cache="svm"
        )
        stock = released("svm", self.digits)  # its time leaves out start-up and decoding; ours does not
        yield whole("SVM", run) | stock | {"plain": stock["released"]}

    def adaboost(self) -> Iterator[Row]:
        times = python(
            "-m", "benchmarks.plain", "boosting", 2, *(self.digits / name / "train" for name in "abc")
        ).json()
        yield {
            "job": "AdaBoost stage",
            "seconds": times["ours"],
            "released": times["seconds"],
            "plain": times["seconds"],
        }

    def predicting(self, title: str, images: Path, stock: Row, *flags: object) -> Row:
        brief = ("--dataset", self.photos(2), "--target", "none", "--recipe", "paper", "--steps", 1, "--batch-size", 2)
        run = python("predict.py", self.train(*DEEPALL, *brief, *flags).folder, images)
        return whole(f"predict.py, {title}, {len(run.output.splitlines()) - 1:,} images", run) | stock

    def predict(self) -> Iterator[Row]:
        for backbone, images in (("cnn", self.photos(1)), ("cnn", self.digits), ("resnet18", self.photos(100))):
            yield self.predicting(backbone, images, plain("predict", backbone, images), "--backbone", backbone)

    def vit(self) -> Iterator[Row]:
        for title, (ours, theirs) in VITS.items():
            images = self.photos(200 if self.on_gpu else 100 if title == "DINOv2-S" else 30)
            stock = plain("predict", theirs, images)
            stock["released"] = plain("predict", theirs, images, "fp32")["plain"]
            yield self.predicting(title, images, stock, "--frozen", "--backbone", ours)
            if not self.on_gpu and title == "DINOv2-S":
                yield self.predicting(
                    f"{title} in int8", images, stock, "--frozen", "--backbone", ours, "--precision", "int8"
                )

    def check(self) -> Iterator[Row]:
        for name, folder in (("PACS", self.pacs), ("24,000 small images", self.digits)):
            stock = plain("check", folder)
            for state in ("cold", "warm"):
                yield (
                    whole(f"check, {name}, {state} cache", self.train("datasets.py", "check", folder, cache="check"))
                    | stock
                )

    def sweep(self) -> Iterator[Row]:
        """The plain way is a shell loop over the same commands."""
        flags = ("demo", "--methods", "mlp", "--targets", "chalk", "ink", "--seeds", 0, 1, 2, 3)
        commands = [line.split()[1:] for line in python("sweep.py", *flags, "--dry-run").output.splitlines()]
        looped = sum(self.train(*words).seconds for words in commands)
        yield whole("sweep, 8 small runs and their report", self.train("sweep.py", *flags)) | {"plain": looped}
        yield whole(
            "report.py, results/runs.csv", python("report.py", "results/runs.csv", "--out", self.scratch / "report")
        )

    def choosing(self) -> Iterator[Row]:
        """The plain way starts a command for each trial."""
        demo = ("--dataset", "demo", "--target", "ink", "--steps", 40)
        for title, flags in (
            ("search", ("--search", "--trials", 4)),
            ("auto", ("--recipe", "auto", "--weights", "none")),
        ):
            run = self.train("train_er.py", *demo, *flags, out=title)
            trials = len(list((self.scratch / title).glob("trials/*/result.json")))
            yield whole(f"{title} on demo, {trials} trials", run) | {
                "plain": (trials + 1) * self.train("train_er.py", *demo).seconds
            }


def main() -> None:
    parser = command_parser(__doc__)
    add_options(parser, ["data_dir"], default=Options.data_dir)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--csv", type=Path, help="written after every row; other jobs' rows stay")
    arguments = parser.parse_args()
    rows = {}
    if arguments.csv and arguments.csv.exists():
        rows = {row["job"]: row for row in read_table(arguments.csv, ["job"]).rows.values()}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data_dir.resolve(), Path(scratch))
        for name in arguments.jobs:
            for row in bench.resnet(name) if name.startswith("resnet") else getattr(bench, name)():
                row |= {f"times_{way}": row[way] / row["seconds"] for way in ("released", "plain") if way in row}
                rows[row["job"]] = {
                    "job": row["job"],
                    **{key: f"{row[key]:.3g}" if key in row else "" for key in COLUMNS},
                }
                print(", ".join(f"{key} {value}" for key, value in rows[row["job"]].items() if value), flush=True)
                if arguments.csv:
                    write_csv(arguments.csv, rows.values())


if __name__ == "__main__":
    main()
