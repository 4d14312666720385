"""Commands that plan, run and compare experiments."""

from pathlib import Path

from afpe_monai.analysis import comparison
from afpe_monai.cli.arguments import command
from afpe_monai.workflow.settings import check_values


@command("compare", values=["resamples", "seed"])
def compare(
    *files: str,
    metric: str | None = None,
    output: str = "comparison",
    test: str = "paired",
    resamples: int = 1000,
    seed: int = 0,
) -> None:
    """Compare runs on the same cases, with intervals and corrected p-values.

    Args:
        files: Each run's predictions.csv.
        metric: Such as auroc, auprc or r2. By default the task's usual one.
        output: The folder for comparison.json and the report.
        test: paired, or paper for the paper's t-test, which overstates significance.
        resamples: The number of bootstrap resamples.
        seed: Seeds the resamples.
    """
    check_values({"resamples": resamples, "seed": seed})
    print(comparison.compare(files, metric, Path(output), test=test, resamples=resamples, seed=seed))
