import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.splits import apply_split, make_cohort, write_split
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Multilabel, Regression

CLASSES = Multiclass(("a", "b"))
NO_TARGETS = Regression(())


def case(index, target=None, group=None, image=None):
    return Case(Path(f"/{index if image is None else image}.png"), target, group, id=f"{index:04d}")


def split(cases, task=NO_TARGETS, seed=0):
    return make_cohort("test", task, [(None, one) for one in cases], seed)


def ids(cohort):
    return {name: [one.id for one in cases] for name, cases in cohort.splits.items()}


def test_each_class_is_split_70_15_15():
    cohort = split([case(i, (1, 0) if i < 20 else (0, 1)) for i in range(200)], CLASSES)
    counts = [np.sum([one.target for one in cases], axis=0).tolist() for cases in cohort.splits.values()]
    assert counts == [[14, 126], [3, 27], [3, 27]]
    assert cohort.generated_split


@pytest.mark.parametrize("seed", range(3))
def test_the_rarest_label_reaches_every_split(seed):
    cases = [case(i, (i % 2, 1 if i < 4 else np.nan)) for i in range(200)]
    cohort = split(cases, Multilabel(("common", "rare")), seed)
    assert [sum(one.target[1] == 1 for one in cases) for cases in cohort.splits.values()] == [2, 1, 1]


def test_each_decile_of_a_measurement_is_split_alike():
    cohort = split([case(i, (i**2,)) for i in range(200)], Regression(("size",)))
    assert Counter(int(one.id) // 20 for one in cohort.splits["test"]) == dict.fromkeys(range(10), 3)


def test_cases_tied_by_patient_or_image_stay_together():
    # Within each four, 0-1 and 2-3 share a patient and 1-2 an image.
    cases = [case(i, group=f"{'pP'[i % 2]}{i // 2}", image=i - (i % 4 == 2)) for i in range(80)]
    sizes = [Counter(int(one) // 4 for one in found) for found in ids(split(cases)).values()]
    assert [list(size.values()) for size in sizes] == [[4] * 14, [4] * 3, [4] * 3]


def test_the_seed_decides_and_the_row_order_does_not():
    cases = [case(i, (i % 2, 1 - i % 2), f"p{i // 3}") for i in range(60)]
    shuffled = random.Random(0).sample(cases, len(cases))
    assert ids(split(cases, CLASSES)) == ids(split(shuffled, CLASSES)) != ids(split(cases, CLASSES, seed=1))


def test_three_cases_fill_three_splits():
    assert [len(found) for found in ids(split([case(i) for i in range(3)])).values()] == [1, 1, 1]


def test_val_is_carved_from_train():
    listed = [("train" if i < 85 else "test", case(i)) for i in range(90)]
    cohort = make_cohort("test", NO_TARGETS, listed, 0)
    assert [len(found) for found in ids(cohort).values()] == [70, 15, 5]
    assert min(ids(cohort)["test"]) == "0085"
    assert cohort.generated_split


def test_a_saved_split_is_restored_and_new_cases_go_to_test(tmp_path, caplog):
    first = split([case(i, group=f"p{i}") for i in range(20)])
    write_split(tmp_path / "split.csv", first)
    later = split([case(i, group=f"p{i}") for i in range(22)], seed=5)
    expected = ids(first) | {"test": [*ids(first)["test"], "0020", "0021"]}
    assert ids(apply_split(later, tmp_path / "split.csv")) == expected
    assert "2 of 22 cases are not in" in caplog.text


@pytest.mark.parametrize("moved", ["data/old/{}.png", "/new/{}.png", "{}.png"])
def test_training_cases_that_have_moved_never_count_as_test(tmp_path, moved):
    def listed_as(pattern):
        return split([Case(Path(f"/{i}.png"), id=pattern.format(i)) for i in range(20)])

    write_split(tmp_path / "split.csv", listed_as("old/{}.png"))
    with pytest.raises(InputError, match=r"may be the (train|val) case old/"):
        apply_split(listed_as(moved), tmp_path / "split.csv")


def test_ids_that_repeat_across_splits_keep_their_split(tmp_path):
    splits = {name: [Case(np.zeros(1), id="0")] for name in ("train", "val", "test")}
    cohort = Cohort("npz", NO_TARGETS, splits)
    write_split(tmp_path / "split.csv", cohort)
    assert apply_split(cohort, tmp_path / "split.csv").splits == splits


def test_an_unknown_name_in_a_saved_split_is_refused(tmp_path):
    (tmp_path / "split.csv").write_text("id,split\n0000,tset\n")
    with pytest.raises(InputError, match="line 2: unknown split 'tset'"):
        apply_split(split([case(0)]), tmp_path / "split.csv")
