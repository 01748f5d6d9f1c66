from defeater.cli.common import AsJson, Folder, print_json


def report(folder: Folder, as_json: AsJson = False) -> None:
    """Write the findings as one page, DIR/report.html."""
    from defeater.workflows.report import report

    path = report(folder).path
    if as_json:
        print_json({"report": str(path)})
    else:
        print(f"Wrote {path}")
