"""Commands that list, fetch, pack and convert bundles."""

from afpe_monai.cli.arguments import command
from afpe_monai.workflow.bundle import shipped_bundles
from afpe_monai.zoo import predict as prediction


@command("list")
def list_bundles() -> None:
    """List the bundles that come with this package."""
    rows = [
        (
            name,
            bundle.metadata["version"],
            "yes" if bundle.weights.is_file() else "no",
            bundle.metadata["task"],
        )
        for name, bundle in shipped_bundles().items()
    ]
    prediction.print_table(("name", "version", "weights", "task"), rows)
