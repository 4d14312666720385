"""Which cases belong to one patient, by a table's columns, DICOM headers, folders or file names."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pydicom

from afpe_monai.data.cases import Case
from afpe_monai.data.readers.formats import looks_like_dicom, walk
from afpe_monai.data.readers.guards import reading
from afpe_monai.errors import InputError, caveat
from afpe_monai.tables import is_missing, name_key
from afpe_monai.tasks import Task

logger = logging.getLogger(__name__)

BY_FOLDER, BY_CASE = "by_folder", "by_case"
PATIENT_COLUMNS = (
    *("patient_id", "patient", "patient_no", "patient_no.", "patient_number", "mrn"),
    *("subject_id", "subject", "subj_id", "participant_id", "pid"),
    *(
        f"{person}{mark}{ending}"
        for ending in ("id", "no", "no.", "nr", "nr.", "num", "number", "code", "name")
        for person in ("patient", "pat", "pt", "subject", "subj", "participant", "person")
        for mark in ("_", "-")
    ),
    "participant",
    "person",
    "group",  # Last, since beside one of the others it is a study's arm or a diagnosis.
)
CASE_COLUMN = re.compile(r"case-?(id|no\.?|nr\.?|number|name)")
_ID_COLUMN = re.compile(
    r"(study|exam|anon|record)?-?(id|no\.?|nr\.?|number|code|name)|case|accession.*"
    r"|.*(patient|subject)(en)?\W*(u?id|no|nr|number|code|name|\W|$)(\W.*)?"
)
_DICOM_KEYWORDS = {"PatientID": "patient", "PatientName": "patient", "StudyInstanceUID": "study"}
_SPLIT_FOLDER = re.compile(r"train|val|test|^images(tr|ts)$", re.IGNORECASE)
_FIRST_NUMBER = re.compile(r"\D*\d+(?=[_\- ])")

Keys = list[str | None]  # For each case, what it shares with the others of its patient.


def patient_key(patient: str) -> str:
    """What the spellings of one patient share. Spreadsheets turn 001 into 1, and pandas into 1.0."""
    text = re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", patient).casefold())
    return re.sub(r"0*(\d+)|[\W_]", lambda match: f"{match[1]}." if match[1] else "", text)


def assign_patients(
    cases: Sequence[Case], task: Task, column: str | None, setting: str | None
) -> tuple[list[Case], str]:
    """The cases with their patients, and `Cohort.grouped_by`.

    Args:
        column: The manifest's column that the cases' patients were read from, if any.
        setting: The setting `patient_column`.
    """
    keys: Keys = [case.patient for case in cases]
    grouped_by = f"patient (the column {column})" if column else "patient"
    if setting == BY_CASE:
        keys = [None] * len(cases)
    elif setting == BY_FOLDER:
        if not all(isinstance(case.scan, Path) for case in cases):
            raise InputError("Scans in memory lie in no folder. Give each case its patient.")
        depth = _common_depth(cases)
        keys = ["/".join(case.scan.parts[depth:-1]) or None for case in cases]
        grouped_by = "folder"
    elif not any(keys):
        keys, grouped_by = _infer(cases, task)
    elif column and (empty := [case.id for case in cases if not case.cells[column]]):  # as below merged cells
        raise InputError(
            f"{column} is empty for {len(empty)} case(s), such as {empty[0]}. "
            "Fill it in, or write NA for a patient who has no other case."
        )
    elif not setting and name_key(column or "") == "group" and _repeat(keys) and not _are_small_groups(keys):
        raise _doubt(f"The column {column} has only {_count(keys)} value(s)", column)

    if not any(keys):
        grouped_by = ""
    elif unknown := keys.count(None):
        grouped_by += ", where known"
        caveat(f"{unknown} of {len(keys)} cases have no patient, so each counts as a patient of its own.")
    else:
        logger.info("%d patients, by %s.", _count(keys), grouped_by.removeprefix("patient ").strip("()"))
    spellings = {patient_key(key): key for key in sorted(filter(None, keys), reverse=True)}
    named = zip(cases, keys, strict=True)
    return [replace(case, patient=key and spellings[patient_key(key)]) for case, key in named], grouped_by


def _infer(cases: Sequence[Case], task: Task) -> tuple[Keys, str]:
    """Of the signs that cases belong together, the one that gives the fewest groups."""
    scans = {case.scan if isinstance(case.scan, Path) else case.id: case for case in cases}
    distinct = list(scans.values())  # Rows that share a scan stay together anyway.
    columns: dict[str, Keys] = {
        name: [None if is_missing(case.cells[name]) else case.cells[name] for case in distinct]
        for name in cases[0].cells
    }
    signs = {
        f"the column {name}": keys
        for name, keys in columns.items()
        if CASE_COLUMN.fullmatch(name_key(name)) and _repeat(keys)
    }
    if all(isinstance(scan, Path) for scan in scans):
        signs |= _by_headers(distinct)
        if _are_small_groups(folders := _by_folders(distinct, task)):
            signs["folder"] = folders
        elif _repeat(folders) and not signs:
            raise _doubt(f"The scans lie in {_count(folders)} folders, such as {next(filter(None, folders))}")
        starts: Keys = [match and match[0] for match in (_FIRST_NUMBER.match(c.scan.name) for c in distinct)]
        if not signs and all(starts) and _are_small_groups(starts):
            signs["the start of the file name"] = starts
    if not signs:
        for name, keys in columns.items():
            if _ID_COLUMN.fullmatch(name_key(name)) and _are_small_groups(keys):
                raise _doubt(f"Several cases share their {name}", name)
        return [None] * len(cases), ""
    best = min(signs, key=lambda sign: _count(signs[sign]))
    found = dict(zip(scans, signs[best], strict=True))
    return [found[case.scan if isinstance(case.scan, Path) else case.id] for case in cases], best


def _by_headers(cases: Sequence[Case]) -> dict[str, Keys]:
    """The first attribute that varies. An anonymiser may have given all patients one id."""
    headers = [_read_header(case.scan) for case in cases]
    for keyword, meaning in _DICOM_KEYWORDS.items():
        keys = [header.get(keyword) or None for header in headers]
        if len(set(keys) - {None}) > 1 and (meaning == "patient" or _repeat(keys)):
            return {f"{meaning} (the DICOM headers)": keys}
    return {}


def _read_header(scan: Path) -> dict[str, str]:
    with suppress(InputError), reading(scan):  # The scan's reader reports damage.
        for file in filter(looks_like_dicom, chain.from_iterable(walk(scan)) if scan.is_dir() else [scan]):
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            return {keyword: str(header.get(keyword) or "") for keyword in _DICOM_KEYWORDS}
    return {}


def _by_folders(cases: Sequence[Case], task: Task) -> Keys:
    """Each scan's outermost folder that is not common to all, nor one for each split or each class."""
    depth = _common_depth(cases)
    while any(names := [next(iter(case.scan.parts[depth:-1]), None) for case in cases]):
        folders, classes = set(names), [repr(case.target) for case in cases]
        by_class = len(folders) == len(set(classes)) == len(set(zip(names, classes, strict=True)))
        by_split = all(_SPLIT_FOLDER.search(name) for name in folders if name)
        if len(folders) > 1 and not by_split and not (by_class and task.gives_probabilities):
            return names
        depth += 1
    return names


def _common_depth(cases: Sequence[Case]) -> int:
    levels = zip(*(case.scan.parts for case in cases), strict=False)
    return next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), 0)


def _count(keys: Keys) -> int:
    return len(set(keys) - {None}) + keys.count(None)


def _repeat(keys: Keys) -> bool:
    return _count(keys) < len(keys)


def _are_small_groups(keys: Keys) -> bool:
    """Whether there are at least as many groups as cases in one. Sites and classes are few and large."""
    known: Keys = [key for key in keys if key]
    return _repeat(known) and _count(known) ** 2 >= len(known)


def _doubt(sign: str, column: str | None = None) -> InputError:
    if_so = f"--patient_column {column!r} if that is the patient" if column else None
    if_so = if_so or f"--patient_column {BY_FOLDER} if the folder that holds a scan is its patient's"
    return InputError(
        f"{sign}, so it is not clear which cases belong to one patient. Add a column patient_id, or give "
        f"{if_so}, or --patient_column {BY_CASE} if no two cases share one."
    )
