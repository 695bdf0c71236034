"""Measures `audit` beside CleanVision and cleanlab, on real photos with planted faults.

python -m benchmarks.audit DATA [SUITE...] [--cache DIRECTORY] [--seeds N] [--size N]

The thresholds were chosen with seeds below 100, so the faults here are planted with seeds from 100.
"""

import argparse
import contextlib
import io
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import apsw
import numpy as np
from PIL import Image, ImageOps
from scipy.signal import fftconvolve

import sqlcbir
from benchmarks.support import timing
from benchmarks.support.augmentations import recompress_image, scale_image
from benchmarks.support.labelled_dataset import print_table
from sqlcbir.audit.pipeline import AuditOptions, Auditor
from sqlcbir.descriptors.serialization import blob
from sqlcbir.ingest.report import ignore_progress
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.store.database import Database

FIRST_SEED = 100
CLEANVISION_SCRIPT = "import sys, cleanvision; cleanvision.Imagelab(data_path=sys.argv[1]).find_issues(verbose=False)"
CHECKS_WITHOUT_COPIES = ["wrong_label", "outlier", "blurry", "dark", "overexposed", "low_information", "odd_size"]


def list_photos(directory):
    return sorted(directory.rglob("*.jpg"))


def compute_average_precision(ranked, positives):
    """Return the average precision of the `ranked` items. A positive that is not ranked counts as 0."""
    ranks = np.flatnonzero([item in positives for item in ranked]) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / len(positives))


def blur_photo(path, random, is_motion):
    """Return the photo with a disc blur of radius 4 to 8, or motion of 15 to 30, in 1,024ths of its side, and noise."""
    (image := Image.open(path)).thumbnail((1024, 1024))
    scale, (y, x) = max(image.size) / 1024, np.mgrid[-16:17, -16:17]
    if is_motion:
        angle, length = random.uniform(0, np.pi), scale * random.uniform(15, 30)
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        kernel = np.clip(1 - abs(across), 0, 1) * np.clip(length / 2 + 0.5 - abs(along), 0, 1)
    else:
        kernel = np.clip(scale * random.uniform(4, 8) + 0.5 - np.hypot(x, y), 0, 1)
    padded = np.pad(np.asarray(image.convert("RGB"), np.float32), ((16, 16), (16, 16), (0, 0)), "edge")
    pixels = fftconvolve(padded, (kernel / kernel.sum()).astype(np.float32)[..., None], "valid")
    return Image.fromarray((pixels + random.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8))


def measure_blur(arguments, directory):
    import cleanvision

    data, random = arguments.data, np.random.default_rng(FIRST_SEED)
    clean = [path for name in ("wang", "caltech") for path in list_photos(data / name)[1::4]]
    groups = {name: list_photos(data / "blur" / name) for name in ("sharp", "defocus", "motion")}
    groups |= {"camera": list_photos(data / "camera"), "clean": clean, "objects": list_photos(data / "objects")[1::4]}
    for index, path in enumerate([*list_photos(data / "cars")[1::2], *clean[:250:5]]):
        for name, image in (
            ("blurred", blur_photo(path, random, index % 2)),
            ("fog", Image.open(path).convert("RGB").point(lambda level: 170 + level // 4)),
        ):
            groups.setdefault(name, []).append(directory / f"{name}{index}.jpg")
            image.save(groups[name][-1], quality=88)
    paths = [str(path) for group in groups.values() for path in group]
    collection = sqlcbir.Collection(connection := apsw.Connection(""))
    collection.add({path: path for path in paths}, lookup=False)
    sharpness = dict(connection.execute("SELECT path, sharpness FROM cbir_images JOIN cbir_quality ON image_id = id"))
    with contextlib.redirect_stdout(io.StringIO()):
        (lab := cleanvision.Imagelab(filepaths=paths)).find_issues({"blurry": {}}, n_jobs=1, verbose=False)
    rows = []
    for name, scores, flagged in (
        ("sqlcbir", sharpness, {finding.path for finding in collection.audit("blurry")}),
        ("CleanVision", lab.issues["blurry_score"], set(lab.issues.index[lab.issues["is_blurry_issue"]])),
    ):
        values = {group: np.array([scores[str(path)] for path in files]) for group, files in groups.items()}
        sharp, blurred = np.r_[values["sharp"], values["camera"]], np.r_[values["defocus"], values["motion"]]
        first_count = np.count_nonzero(values["sharp"] > np.maximum(values["defocus"], values["motion"]))
        subsets = [groups["defocus"] + groups["motion"], *map(groups.get, ("blurred", "clean", "objects", "fog"))]
        rates = [np.mean([str(path) in flagged for path in subset]) for subset in subsets]
        rows.append((name, np.mean(sharp[:, None] > blurred), f"{first_count} of {len(values['sharp'])}", *rates))
    flagged_columns = ["flagged: real blur", "synthetic blur", "sharp photos", "objects", "fog"]
    print_table("Blur", ["tool", "AUC", "sharp first", *flagged_columns], rows)


def read_features(arguments, name):
    """Return the label and the features blob of each photo in the set `name`, from a cached database."""
    with contextlib.closing(apsw.Connection(str(arguments.cache / f"{name}.db"))) as connection:
        sqlcbir.Collection(connection).ingest(arguments.data / name, subject=not arguments.no_model)
        rows = connection.execute("SELECT path, features FROM cbir_images ORDER BY path").fetchall()
    return np.array([Path(path).parent.name for path, _ in rows]), [features for _, features in rows]


def rank_with_cleanlab(vectors, labels):
    """Return the indexes of the likeliest wrong labels and outliers first."""
    from cleanlab.outlier import OutOfDistribution
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    classes, vectors = np.unique(labels, return_inverse=True)[1], (vectors - vectors.mean(axis=0)) / vectors.std()
    probabilities = cross_val_predict(LogisticRegression(max_iter=300), vectors, classes, cv=5, method="predict_proba")
    return {
        "wrong_label": np.argsort(get_label_quality_scores(classes, probabilities)),
        "outlier": np.argsort(OutOfDistribution().fit_score(features=vectors, verbose=False)),
    }


def measure_labels(arguments, directory):
    (all_labels, blobs), (_, foreign_blobs) = (read_features(arguments, name) for name in ("caltech", "wang"))
    names, results = np.unique(all_labels), defaultdict(list)
    for class_size, seed in ((size, FIRST_SEED + seed) for size in (20, 40) for seed in range(arguments.seeds)):
        random = np.random.default_rng(seed)
        indexes = np.concatenate(
            [random.permutation(np.flatnonzero(all_labels == name))[:class_size] for name in names]
        )
        count, labels = len(indexes), list(all_labels[indexes])
        planted = {"wrong_label": set(random.choice(count, count // 25, replace=False).tolist())}
        planted["outlier"] = set(range(count, count + count // 50))
        for index in planted["wrong_label"]:
            labels[index] = random.choice(names[names != labels[index]])
        labels += list(random.choice(names, count // 50))
        features = [blobs[index] for index in indexes]
        features += [foreign_blobs[index] for index in random.choice(len(foreign_blobs), count // 50, replace=False)]
        collection = sqlcbir.Collection(connection := apsw.Connection(""))
        collection.add({f"{label}/{index}": features[index] for index, label in enumerate(labels)})
        for channel, weights in [("blend", 0.45), ("subject", "subject=1")][: 2 - arguments.no_model]:
            auditor = Auditor(Database(connection), FeatureIndex(), AuditOptions(weights=weights), ignore_progress)
            peer_rankings = rank_with_cleanlab(collection.vectors(channel)[1], labels)
            for check, find in (
                ("wrong_label", auditor.label_checks.find_wrong_labels),
                ("outlier", auditor.label_checks.find_outliers),
            ):
                ranked, listed = ([int(Path(finding.path).name) for finding in found] for found in (find(0), find()))
                rankings = ranked, listed, peer_rankings[check]
                results[check, count, channel].append(
                    [
                        *(compute_average_precision(ranking, planted[check]) for ranking in rankings),
                        len(listed),
                        len(planted[check].intersection(listed)),
                        len(planted[check]),
                    ]
                )
    print_table(
        f"Wrong labels and outliers in Caltech: average precision, and mean counts, over {arguments.seeds} seeds",
        [
            "check",
            "images",
            "features",
            "all ranked",
            "listed only",
            "cleanlab",
            "listed",
            "of them planted",
            "planted",
        ],
        [(*key, *np.mean(values, axis=0)) for key, values in sorted(results.items())],
    )


def crop_randomly(image, random):
    """Return a crop with 70 to 95% of each side of `image`."""
    size = image.size * random.uniform(0.7, 0.95, 2)
    corner = random.random(2) * (image.size - size)
    return image.crop(np.r_[corner, corner + size].astype(int).tolist())


LEAK_EDITS = {
    "cropped": crop_randomly,
    "mirrored": lambda image, random: ImageOps.mirror(image),
    "recompressed": lambda image, random: recompress_image(
        scale_image(image, random.uniform(0.6, 1)), "JPEG", quality=int(random.integers(25, 70))
    ),
    "all three": lambda image, random: recompress_image(
        ImageOps.mirror(crop_randomly(image, random)), "JPEG", quality=50
    ),
}


def write_split_dataset(photos, directory, leak_count):
    """Copy `photos` to train/ and test/ in `directory`, plant leaks, and map each leak's name to its source's."""
    random, sources = np.random.default_rng(FIRST_SEED), {}
    for index, path in enumerate(photos):
        for split in "train", "test":
            (directory / split / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / ("train" if index % 5 else "test") / path.parent.name / f"{index}.jpg")
    training_indexes = random.permutation([index for index in range(len(photos)) if index % 5])
    for number, index in enumerate(training_indexes[:leak_count]):
        name, edit = list(LEAK_EDITS.items())[number % len(LEAK_EDITS)]
        leak = directory / "test" / photos[index].parent.name / f"{name} {index}.jpg"
        edit(Image.open(photos[index]).convert("RGB"), random).save(leak, quality=90)
        sources[leak.name] = f"{index}.jpg"
    return sources


def measure_leaks(arguments, directory):
    rows = []
    for name in "wang", "caltech":
        sources = write_split_dataset(list_photos(arguments.data / name), directory / name, 200)
        collection = sqlcbir.Collection(apsw.Connection(str(directory / f"{name}.db")))
        collection.ingest(directory / name)
        found = {Path(finding.path).name: Path(finding.related_path).name for finding in collection.audit("leak")}
        recalls = (
            np.mean([found.get(leak) == source for leak, source in sources.items() if leak.startswith(prefix)])
            for prefix in ("", *LEAK_EDITS)
        )
        rows.append((name, *recalls, len(found.keys() - sources.keys())))
    print_table("Leaks found with their training image", ["set", "all", *LEAK_EDITS, "others listed"], rows)


def measure_speed(arguments, directory):
    timing.print_heading("Ingest and audit, with a report", *timing.COMPARISON_COLUMNS)
    photo_sets = {
        "wang": list_photos(arguments.data / "wang")[:: max(1, 100_000 // arguments.size)],
        "large photos": [path for name in ("blur", "camera") for path in list_photos(arguments.data / name)],
    }
    for name, photos in photo_sets.items():
        write_split_dataset(photos, directory / name, len(photos) // 50)
        database = directory / "speed.db"

        def run_sqlcbir(name=name, database=database):
            timing.run_command(*timing.SQLCBIR_COMMAND, "ingest", timing.remove_file(database), directory / name)
            timing.run_command(*timing.SQLCBIR_COMMAND, "audit", database, "--report", directory / "audit.html")

        run_sqlcbir()  # Compile the kernels.
        peer_command = sys.executable, "-c", CLEANVISION_SCRIPT, directory / name
        seconds = (
            timing.time_call(run_sqlcbir),
            timing.time_call(lambda command=peer_command: timing.run_command(*command)),
        )
        timing.print_comparison(f"{name}, {len(photos):,}", seconds[0], "CleanVision", seconds[1], min_speedup=2)


def write_large_database(path, labels, blobs, count):
    """Store `count` images in classes of 100, of which 2% are mislabeled. Each mixes the features of three photos."""
    random, channels = np.random.default_rng(FIRST_SEED), blob.stack_parts(blobs, blob.CHANNELS_SLICE)
    members = np.array([np.flatnonzero(labels == name) for name in np.unique(labels)])

    def generate_items():
        for class_index in range(count // 100):
            sources = [random.choice(rows, 100) for rows in random.choice(members, 3)]
            mixed = np.concatenate(
                [channels[rows, part * 128 : part * 128 + 128] for part, rows in enumerate(sources)], 1
            )
            for index, row in enumerate(mixed):
                label = class_index if index >= 2 else random.integers(count // 100)
                yield (
                    f"class {label}/{class_index}-{index}",
                    blob.replace_channels(blobs[sources[0][index]], row.tobytes()),
                )

    with contextlib.closing(apsw.Connection(str(path))) as connection:
        sqlcbir.Collection(connection).add(generate_items())
        connection.execute("UPDATE cbir_images SET width = 300, height = 200")
        connection.execute("INSERT INTO cbir_quality SELECT id, 0.5, 0.5, 0.9 FROM cbir_images")


def measure_scaling(arguments, directory):
    photos = list_photos(arguments.data / "caltech")
    labels, blobs = np.array([path.parent.name for path in photos]), list(map(sqlcbir.features, photos))
    rows, previous_seconds = [], None
    for count in arguments.size // 100, arguments.size // 10, arguments.size:
        write_large_database(database := directory / f"{count}.db", labels, blobs, count)
        command = [*timing.SQLCBIR_COMMAND, "audit", database, *(f"--check={check}" for check in CHECKS_WITHOUT_COPIES)]
        if previous_seconds is None:
            timing.run_command(*command)  # Compile the kernels.
        memory = []
        seconds = timing.time_call(
            lambda command=command, memory=memory: memory.append(timing.measure_peak_memory(*command))
        )
        rows.append((f"{count:,}", seconds, seconds / previous_seconds if previous_seconds else "", memory[0] // 10**6))
        previous_seconds = seconds
    print_table(
        "Without duplicates and leaks: at most 15× and 2,000 MB", ["images", "seconds", "× the time", "MB"], rows
    )


SUITES = {
    "blur": measure_blur,
    "labels": measure_labels,
    "leaks": measure_leaks,
    "speed": measure_speed,
    "scaling": measure_scaling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    parser.add_argument(
        "--cache", type=Path, default=Path(tempfile.gettempdir(), "sqlcbir-audit"), help="for the subject vectors"
    )
    parser.add_argument("--no-model", action="store_true", help="skip the subject channel")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--size", type=int, default=100_000, help="of the largest set; speed takes a hundredth of it")
    arguments = parser.parse_args()
    arguments.cache.mkdir(exist_ok=True)
    for name in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory() as directory:
            SUITES[name](arguments, Path(directory))


if __name__ == "__main__":
    main()
