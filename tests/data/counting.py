from dataclasses import replace

from afpe_monai.data.scan_types import SCAN_TYPES


def count_reads(monkeypatch, kind):
    """A list that gains the path of each file that is read as `kind`."""
    paths, scan = [], SCAN_TYPES[kind]
    monkeypatch.setitem(
        SCAN_TYPES, kind, replace(scan, read=lambda path: paths.append(path) or scan.read(path))
    )
    return paths
