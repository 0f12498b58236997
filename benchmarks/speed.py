"""Times each job through the public commands, on an idle machine. Uses the GPU if there is one.

python -m benchmarks.speed DATA --baselines FILE [--jobs resnet18 cnn ...] [--csv FILE]

DATA holds pacs/, MNIST/ and digits4/. FILE is the script of reference timings: see docs/speed.md.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.measure import Measured, python
from domaingen.__main__ import COMMANDS as COMMANDS
from domaingen.cli import command_parser
from domaingen.reports.tables import as_text
from domaingen.storage import write_csv

Row = dict[str, Any]
PACS_SOURCES = ("--dataset", "pacs", "--target", "none", "--sources", "art_painting", "cartoon", "sketch")
DIGITS = ("--dataset", "digits4", "--target", "mnist_m")


def seconds_per_step(run: Measured) -> float:
    """After the first step, as the baselines count; batches and augmentation included."""
    timing = run.read("timing.json")
    return timing["seconds"]["other_steps"] / (timing["steps"] - 1)


class Bench:
    def __init__(self, data: Path, baselines: Path | None, scratch: Path, brief: bool) -> None:
        self.data, self.baselines, self.scratch, self.brief = data, baselines, scratch, brief
        self.machine = python("-m", "benchmarks.reference", "peak").json()
        self.on_gpu = self.machine["device"] == "cuda"

    def train(self, script: str, *flags: object, cache: str = "cache") -> Measured:
        out = tempfile.mkdtemp(dir=self.scratch)
        return python(script, *flags, "--data-dir", self.data, "--out", out, "--cache-dir", self.scratch / cache)

    def baseline(self, job: str, *flags: object) -> Row:
        if not self.baselines:
            return {}
        measured = python(self.baselines, job, self.data, *flags)
        seconds = next(value for name, value in measured.json().items() if name.startswith("seconds"))
        return {"against": seconds, "against_gb": measured.peak_gb}

    def share_of_peak(self, run: Measured, seconds: float, trained: int, evaluated: int = 0) -> Row:
        if self.brief:
            return {}
        cost = python("-m", "benchmarks.reference", "flops", run.folder / "best.pt").json()
        gflops = (trained * cost["training"] + evaluated * cost["forward"]) / seconds
        return {"share_of_peak": gflops / self.machine["gflops"]}

    def overheads(self, name: str, run: Measured) -> Iterator[Row]:
        timing = run.read("timing.json")
        seconds = timing["seconds"]
        yield {
            "job": f"{name}: start to first step",
            "seconds": timing["started_at"] - run.started_at + seconds["set_up"],
        }
        yield {"job": f"{name}: one checkpoint", "seconds": seconds["checkpoints"] / timing["saves"]}

    def resnet(self, backbone: str) -> Iterator[Row]:
        slow = backbone == "resnet50" and not self.on_gpu
        steps = (200 if backbone == "resnet50" else 400) if self.on_gpu else 3 if slow else 4
        steps *= 3 if self.machine["dtype"] == "torch.bfloat16" and not self.on_gpu else 1  # they are that much shorter
        flags = (*PACS_SOURCES, "--backbone", backbone, "--steps", steps, "--weights", "none")  # as the baseline's
        er = self.train("train_er.py", *flags)
        ours = {"seconds": seconds_per_step(er), "gb": er.peak_gb}
        reference = partial(self.baseline, "er-resnet", "--backbone", backbone, *(["--repeats", 1] if slow else []))
        yield {"job": f"{backbone}: ER step", **ours, **reference(), **self.share_of_peak(er, ours["seconds"], 192)}
        deepall = self.train("train_baselines.py", "--method", "deepall", *flags)
        yield {"job": f"{backbone}: ER step, against one pass", **ours, **reference("--backbone-passes", 1)}
        yield {"job": f"{backbone}: ER step, against our DeepAll", **ours, "against": seconds_per_step(deepall)}
        validation = er.read("timing.json")["seconds"]["validation"]
        yield {"job": f"{backbone}: validation, {er.read('result.json')['n_val']} images", "seconds": validation}
        yield from self.overheads(backbone, er)

    def cnn(self) -> Iterator[Row]:
        run = self.train(
            "train_er.py", "--dataset", "rotated_mnist", "--target", 0, "--steps", 3000 if self.on_gpu else 400
        )
        seconds = seconds_per_step(run)
        share = self.share_of_peak(run, seconds, 160)
        yield {
            "job": "cnn: ER step",
            "seconds": seconds,
            "gb": run.peak_gb,
            **self.baseline("er-cnn"),
            **share,
        }
        yield from self.overheads("cnn", run)

    def disent(self) -> Iterator[Row]:
        epochs = 200 if self.on_gpu else 20
        run = self.train("train_disent.py", *DIGITS, "--epochs", epochs)
        spent, result = run.read("timing.json")["seconds"], run.read("result.json")
        seconds = (
            seconds_per_step(run) * run.read("timing.json")["steps"] + spent["validation"] + spent["checkpoints"]
        ) / epochs
        share = self.share_of_peak(run, seconds, result["n_train"], result["n_val"])
        yield {
            "job": "disent: epoch",
            "seconds": seconds,
            "gb": run.peak_gb,
            **self.baseline("disent"),
            **share,
        }
        yield from self.overheads("disent", run)

    def svm(self) -> Iterator[Row]:
        reference = self.baseline("svm")  # its time leaves out start-up and decoding; ours does not
        for state in ("cold", "warm"):
            run = self.train("train_baselines.py", "--method", "svm", *DIGITS, cache="svm")
            yield {"job": f"svm: whole command, {state} cache", "seconds": run.seconds, "gb": run.peak_gb, **reference}

    def adaboost(self) -> Iterator[Row]:
        sources = (self.data / "digits4" / domain / "train" for domain in ("mnist", "rendered", "usps"))
        yield {"job": "adaboost: one stage", **python("-m", "benchmarks.reference", "boosting", 2, *sources).json()}

    def grids(self) -> Iterator[Row]:
        demo = ("--dataset", "demo", "--target", "ink")
        for method, data in (("svm", demo), ("rf", demo), ("adaboost", demo), ("rf", DIGITS)):
            run = self.train("train_baselines.py", "--method", method, "--grid", *data)
            yield {"job": f"{method}: grid on {data[1]}", "seconds": run.seconds, "gb": run.peak_gb}

    def predict(self) -> Iterator[Row]:
        photos = (*PACS_SOURCES[:5], "photo"), self.data / "pacs/images/sketch"
        for backbone, (flags, images) in {"resnet18": photos, "cnn": (DIGITS, self.data / "digits4")}.items():
            brief = ("--recipe", "paper", "--steps", 1, "--batch-size", 2)
            run = self.train("train_baselines.py", "--method", "deepall", *flags, *brief)
            ours, plain = (
                python("predict.py", run.folder, images),
                python("-m", "benchmarks.reference", "predict", backbone, images),
            )
            job = f"predict: {backbone}, {plain.json()['images']} images, whole command"
            yield {
                "job": job,
                "seconds": ours.seconds,
                "gb": ours.peak_gb,
                "against": plain.seconds,
                "against_gb": plain.peak_gb,
            }
            one = python("predict.py", run.folder, next(path for path in images.rglob("*") if path.is_file()))
            yield {"job": f"predict: {backbone}, one image", "seconds": one.seconds, "gb": one.peak_gb}

    def commands(self) -> Iterator[Row]:
        yield {
            "job": "--help, the slowest command",
            "seconds": max(python(f"{name}.py", "--help").seconds for name in COMMANDS),
        }
        for name in ("pacs", "digits4"):
            check = (
                "datasets.py",
                "check",
                name,
                "--data-dir",
                self.data,
                "--out",
                self.scratch,
                "--cache-dir",
                self.scratch / "check",
            )
            for state in ("cold", "warm"):
                yield {"job": f"check {name}: {state} cache", "seconds": python(*check).seconds}
        runs = [
            ("--dataset", "demo", "--target", target, "--seed", seed)
            for target in ("chalk", "ink")
            for seed in range(6)
        ]
        singly = sum(self.train("train_baselines.py", "--method", "mlp", *flags).seconds for flags in runs)
        swept = self.train("sweep.py", "demo", "--methods", "mlp", "--targets", "chalk", "ink", "--seeds", *range(6))
        yield {
            "job": "sweep: 12 small runs and their report, against 12 commands",
            "seconds": swept.seconds,
            "against": singly,
        }


def main() -> None:
    names = ("resnet18", "resnet50", "cnn", "disent", "svm", "adaboost", "predict", "grids", "commands")
    parser = command_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--baselines", type=Path, help="without it, only this project's side is timed")
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--brief", action="store_true", help="only the first row of each job")
    parser.add_argument("--csv", type=Path, help="written after every row")
    arguments = parser.parse_args()
    columns, rows = ("seconds", "against", "ratio", "gb", "against_gb", "share_of_peak"), []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            arguments.data.resolve(),
            arguments.baselines and arguments.baselines.resolve(),
            Path(scratch),
            arguments.brief,
        )
        print("{device}, {dtype}: matrix products peak at {gflops:.0f} GFLOPS".format(**bench.machine), flush=True)
        for name in arguments.jobs:
            measured = bench.resnet(name) if name.startswith("resnet") else getattr(bench, name)()
            for row in islice(measured, 1 if arguments.brief else None):
                row |= {"ratio": row["against"] / row["seconds"]} if "against" in row else {}
                rows.append({"job": row["job"], **{key: f"{row[key]:.3g}" if key in row else "" for key in columns}})
                print(", ".join(f"{key} {value}" for key, value in rows[-1].items() if value), flush=True)
                if arguments.csv:
                    write_csv(arguments.csv, rows)
    print("\n" + as_text([["job", *columns], *(list(row.values()) for row in rows)]))


if __name__ == "__main__":
    main()
