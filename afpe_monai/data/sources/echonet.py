"""EchoNet-Dynamic as it is downloaded: FileList.csv beside Videos/."""

from pathlib import Path, PureWindowsPath

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.sources.problems import Problems, caveat
from afpe_monai.data.sources.splitting import read_split_name
from afpe_monai.errors import InputError, list_problems
from afpe_monai.tables import Row, Table, read_table
from afpe_monai.tasks import Regression

FRAME_SIZE = 112


def read_echonet(folder: Path) -> Cohort:
    """Read the listed split. Each row that cannot be used is left out, and logged with its reason."""
    table = read_table(folder / "FileList.csv", required=("FileName", "EF", "Split"))
    name_column, ef_column, split_column = (table.column(name) for name in ("FileName", "EF", "Split"))
    size_columns = [column for name in ("FrameHeight", "FrameWidth") if (column := table.find(name))]
    if not (folder / "Videos").is_dir():
        raise InputError(f"{folder} has no folder Videos. Put it beside FileList.csv.")
    videos = {_key(path.name): path for path in sorted((folder.resolve() / "Videos").iterdir())}

    splits: dict[str, list[Case]] = {split: [] for split in SPLITS}
    lines: dict[Path, int] = {}
    problems, left_out = Problems(), []
    for row in table.rows:
        name = row[name_column]
        video = videos.get(_key(PureWindowsPath(name).name))
        if video and lines.setdefault(video, row.line) != row.line:
            problems.append(
                f"{table.where(row)}: {name} is listed twice (also at {lines[video]}). Remove one."
            )
        try:
            if video is None:
                raise InputError(f"{table.where(row)}: there is no such video in Videos.")
            _check_size(table, row, size_columns)
            case = Case(video, (_read_ef(table, row, ef_column),), id=video.name)
            splits[read_split_name(table, row, split_column)].append(case)
        except InputError as error:
            left_out.append(f"{name} ({error})")

    values = [value for cases in splits.values() for case in cases for value in case.target or ()]
    if not values:
        problems += ["No row can be used.", *left_out]
    elif max(values) <= 1:
        problems.append(f"{ef_column} is never above 1. Give it in percent, such as 55.2.")
    if problems:
        raise InputError(list_problems(f"{table.path} cannot be used:", problems))
    if left_out:
        caveat(f"Left out {len(left_out)} of {len(table.rows)} rows.", "\n  ".join(["", *left_out]))
    return Cohort("echonet", Regression(("ef",)), splits, tables=(table.path,))


def _key(name: str) -> str:
    return name.lower().removesuffix(".avi")


def _check_size(table: Table, row: Row, columns: list[str]) -> None:
    if any(table.number(row, column) != FRAME_SIZE for column in columns):
        size = "x".join(row[column] or "?" for column in columns)
        raise InputError(f"{table.where(row)}: listed as {size}, not {FRAME_SIZE}x{FRAME_SIZE}.")


def _read_ef(table: Table, row: Row, column: str) -> float:
    if not 0 < (ef := table.number(row, column)) <= 100:
        raise InputError(f"{table.where(row)}: {column} {row[column]!r} is not a percentage above 0.")
    return ef
