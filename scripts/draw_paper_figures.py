"""Draw the paper's three figures, Figures 2 and 3 from the searches that its authors published.

The searches are chestx_isotropy.csv and echonet_isotropy.csv of github.com/NabJa/AFPE (MIT).
"""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from afpe_monai.analysis import (
    Trial,
    best_ratios,
    encodings_at,
    ratio_against_box_shape,
    ratio_by_class,
    read_box_shapes,
    search_landscape,
    similarity_maps,
)
from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path
from afpe_monai.tables import read_table


def read_chestx_search(path: Path) -> list[Trial]:
    """The file has no AUPRC, so each class is scored by the F1 of its precision and recall."""
    table = read_table(path, ["variance_factors"])
    prefix = "valid/recall_"
    classes = [column.removeprefix(prefix) for column in table.columns if column.startswith(prefix)]
    trials = []
    for row in table.rows:
        scores = {}
        for name in classes:
            precision, recall = (table.number(row, f"valid/{of}_{name}") for of in ("precision", "recall"))
            if name != "mean":
                scores[f"f1_{name}"] = 2 * precision * recall / (precision + recall) if recall else 0.0
        trials.append(Trial(tuple(json.loads(row["variance_factors"])), scores))
    return trials


def read_echonet_search(path: Path) -> list[Trial]:
    table = read_table(path, ["time_var", "space_var", "r2"])
    return [
        Trial(
            (table.number(row, "time_var"), table.number(row, "space_var")), {"r2": table.number(row, "r2")}
        )
        for row in table.rows
    ]


def draw_figures(searches: Path, boxes: Path) -> dict[str, Figure]:
    ratios = best_ratios(read_chestx_search(searches / "chestx_isotropy.csv"), "f1")
    echonet = read_echonet_search(searches / "echonet_isotropy.csv")
    return {
        "similarity": similarity_maps(encodings_at((0.5, 2.0), (2.0, 0.5)), grid_size=(15, 15)),
        "ratio-by-class": ratio_by_class(ratios, "F1"),
        "ratio-against-box-shape": ratio_against_box_shape(ratios, read_box_shapes(boxes)),
        "search-landscape": search_landscape(echonet, "r2", {"time": 0, "space": 1}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", type=Path, help="the folder with the two searches")
    parser.add_argument("boxes", type=Path, help="NIH's BBox_List_2017.csv")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).resolve().parents[1] / "docs" / "images"
    )
    arguments = parser.parse_args()
    try:
        for name, figure in draw_figures(arguments.searches, arguments.boxes).items():
            path = arguments.output / f"{name}.png"
            with atomic_path(path) as scratch:
                figure.savefig(scratch, dpi=110, pil_kwargs={"optimize": True})
            print(path)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
