"""Write the tables in docs/ from the studies in results/.

    python scripts/update_results.py [NAME=STUDY ...]

Each STUDY, a study's folder or a JSON file like its study.json, is first copied to results/NAME.json.
A page asks for a table with two lines, and all that stands between them is replaced:

    <!-- results NAME[+NAME...] [METRIC ...] [DECIMALS] -->
    <!-- end results -->

Rows are variants, and columns are conditions × metrics. Further names add their rows, in the columns of the
first. The metric is by default the study's own; `learned_scales` gives the scales that runs learned.
"""

import argparse
import json
import math
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from afpe_monai.analysis.report import SYNTHETIC_WARNING, TableSection
from afpe_monai.analysis.study import Entry, Record, list_entries
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import check_format, read_json, write_text

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^(<!-- results (.+?) -->\n).*?^(<!-- end results -->)", re.MULTILINE | re.DOTALL)


def read_study(path: Path) -> Record:
    return check_format("study", read_json(path), path)


def _with_validation(record: Record) -> Record:
    """So that a table can ask for `val_dice`."""
    for run in record["runs"].values():
        scores = run.get("validation", {})
        run.get("metrics", {}).update({name: {"value": score, "std": None} for name, score in scores.items()})
    return record


def copy_study(source: Path, target: Path) -> None:
    """Copy with six digits and one line to a run, which keeps the file and its diffs short."""
    record = read_study(source / "study.json" if source.is_dir() else source)
    record = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.6g}"))
    runs = [f"    {json.dumps(name)}: {json.dumps(run)}" for name, run in record.pop("runs").items()]
    head = [f"  {json.dumps(name)}: {json.dumps(value)}," for name, value in record.items()]
    write_text(target, "\n".join(["{", *head, '  "runs": {', ",\n".join(runs), "  }", "}\n"]))


def render_page(page: str, results: Path) -> str:
    def render(block: re.Match[str]) -> str:
        names, *metrics = block[2].split()
        digits = int(metrics.pop()) if metrics and metrics[-1].isdigit() else 3
        records = [_with_validation(read_study(results / f"{name}.json")) for name in names.split("+")]
        table = render_table(records, metrics or [records[0]["metric"]], digits)
        return f"{block[1]}\n{table}\n{block[3]}"

    return BLOCK.sub(render, page)


def render_table(records: Sequence[Record], metrics: Sequence[str], digits: int) -> str:
    entries = [entry for record in records for entry in list_entries(record)]
    known = {name for entry in entries for run in entry.runs for name in run["metrics"]}
    for metric in metrics:
        if known and metric not in {*known, "learned_scales"}:
            raise unknown_name("metric", metric, sorted(known))
    conditions = dict.fromkeys(entry.condition for entry in list_entries(records[0]))
    columns = [(condition, metric) for condition in conditions for metric in metrics]
    cells = {
        (e.variant, e.condition, metric): _cell(e, metric, digits) for e in entries for metric in metrics
    }
    variants = [variant for record in records for variant in record["variants"]]
    rows = [[variant, *(cells.get((variant, *column), "") for column in columns)] for variant in variants]
    titles = [
        ", ".join(filter(None, column)) if len(metrics) > 1 else column[0] or column[1] for column in columns
    ]
    table = TableSection("", "", ["", *titles], rows).to_markdown()
    banner = f"**{SYNTHETIC_WARNING}**\n\n" if any(record["synthetic"] for record in records) else ""
    return banner + table + _footnote(records[0])


def _cell(entry: Entry, metric: str, digits: int) -> str:
    if not entry.runs:
        return "not finished"
    if metric == "learned_scales":
        axes = zip(*(run[metric] for run in entry.runs if metric in run), strict=True)
        return ", ".join(f"{statistics.fmean(scales):.3g}" for scales in axes)
    parts = {"{}": entry.mean(metric), "± {}": entry.over_seeds(metric), "({})": entry.over_cases(metric)}
    shown = [form.format(f"{number:.{digits}f}") for form, number in parts.items() if math.isfinite(number)]
    return " ".join(shown).replace("-", "−") or "n/a"


def _footnote(record: Record) -> str:
    """How far a study got, and what it cost. A table of figures that were not trained here has none."""
    runs = record["runs"].values()
    if not any("seed" in run for run in runs):
        return ""
    counts = sorted({len(entry.runs) for entry in list_entries(record)})
    seeds = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    finished = sum("metrics" in run for run in runs)
    minutes = sum(run.get("cpu_seconds", 0) for run in runs if "same_as" not in run) / 60
    if "folds" in record:
        return f"\nFolds per entry: {seeds}, with one seed. Training took {minutes:.0f} CPU-min.\n"
    return f"\nSeeds per entry: {seeds}. Finished: {finished} of {len(runs)} runs, {minutes:.0f} CPU-min.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="NAME=STUDY")
    try:
        for study in parser.parse_args().studies:
            if not (match := re.fullmatch(r"([\w-]+)=(.+)", study)):
                parser.error(f"{study} is not of the form NAME=STUDY.")
            copy_study(Path(match[2]).expanduser(), ROOT / "results" / f"{match[1]}.json")
        for path in sorted((ROOT / "docs").glob("*.md")):
            page = path.read_text(encoding="utf-8")
            if (updated := render_page(page, ROOT / "results")) != page:
                write_text(path, updated)
                print(path)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
