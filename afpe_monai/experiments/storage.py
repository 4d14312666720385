"""A search's Optuna study, in a folder that several processes or machines may share.

Whoever runs a trial holds a lock on its folder. The system frees the lock of a process that dies, so an
unfinished trial with a free lock is known to be abandoned, without heartbeats or waiting.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import optuna
from filelock import BaseFileLock, FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from afpe_monai.analysis.report import check_report_folder
from afpe_monai.data.cases import Cohort
from afpe_monai.experiments.recipe import refuse_changes
from afpe_monai.experiments.runs import DATA, data_digest, refuse_other_data
from afpe_monai.files import writing
from afpe_monai.tasks.base import higher_is_better
from afpe_monai.versioning import check_format, stamp

STUDY_NAME = "scales"
JOURNAL = "optuna.log"


class Storage:
    def __init__(self, folder: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.folder = folder
        self._held: dict[int, BaseFileLock] = {}
        check_report_folder(folder, "search", JOURNAL, "trials")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Reentrant, and it stands in for Optuna's lock, which outlives a killed holder by 30 seconds.
            self.lock = FileLock(folder / ".lock")
            self._journal = JournalStorage(JournalFileBackend(str(folder / JOURNAL), cast(Any, self.lock)))

    def open(self, metric: str, settings: Mapping[str, Any], cohort: Cohort) -> None:
        """Begin the search, or check that it was begun with the same settings and data."""
        direction = StudyDirection.MAXIMIZE if higher_is_better(metric) else StudyDirection.MINIMIZE
        now = {**stamp("search"), "metric": metric, **settings}
        data = data_digest(cohort)
        with self.lock:
            study = optuna.create_study(
                storage=self._journal, study_name=STUDY_NAME, direction=direction, load_if_exists=True
            )
            before = check_format("search", study.user_attrs.get("settings", now), self.folder / JOURNAL)
            # While all trials have failed, the setting that made them fail can be mended.
            if self.count() or before["metric"] != metric:
                refuse_changes(before, now, where := f"The search in {self.folder}")
                refuse_other_data(
                    study.user_attrs.get(DATA), data, cohort, self.folder.glob("trials/*"), where
                )
            study.set_user_attr(DATA, data)
            study.set_user_attr("settings", now)

    def study(self, **options: Any) -> optuna.Study:
        return optuna.load_study(study_name=STUDY_NAME, storage=self._journal, **options)

    def trial(self, number: int, **options: Any) -> optuna.Trial:
        study_id = self._journal.get_study_id_from_name(STUDY_NAME)
        trial_id = self._journal.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self.study(**options), trial_id)

    def trial_folder(self, number: int) -> Path:
        return self.folder / "trials" / str(number)

    def count(self, *states: TrialState) -> int:
        """How many trials are in one of `states`, or by default have not failed."""
        states = states or (TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED)
        return len(self.study().get_trials(deepcopy=False, states=states))

    def claim(self, limit: int) -> int | None:
        """The number of an abandoned trial, or else of a new one if fewer than `limit` count."""
        with self.lock:
            for trial in self.study().get_trials(states=[TrialState.RUNNING]):
                if self._hold(trial.number):
                    return trial.number
            if self.count() >= limit:
                return None
            number = self.study().ask().number
            self._hold(number)
            return number

    def release(self, number: int, failed: bool) -> None:
        with self.lock:
            if failed and self.study().trials[number].state is TrialState.RUNNING:
                self.study().tell(number, state=TrialState.FAIL)
            self._held.pop(number).release()

    def close(self) -> None:
        """Leave the trials that are still held for the next process to resume."""
        for number in list(self._held):
            self.release(number, failed=False)

    def _hold(self, number: int) -> bool:
        folder = self.trial_folder(number)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", blocking=False)
            try:
                lock.acquire()
            except Timeout:
                return False
        self._held[number] = lock
        return True
