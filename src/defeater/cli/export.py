import io
import sys

from defeater.cli.common import AsJson, Folder, print_json


def export(folder: Folder, as_json: AsJson = False) -> None:
    """Print the held-out measurements as CSV."""
    import csv

    from defeater.workflows.export import export

    export(folder, table := io.StringIO(newline=""))
    if as_json:
        table.seek(0)
        print_json({"rows": list(csv.DictReader(table))})
    else:
        sys.stdout.buffer.write(table.getvalue().encode())
