from pathlib import Path

from defeater.cli.common import AsJson, Device, Folder, print_json


def demo(folder: Folder = Path("defeater-demo"), device: Device = None, as_json: AsJson = False) -> None:
    """Train a small SAE and test two plausible labels."""
    from defeater.reporting.terminal.parts import say
    from defeater.reporting.terminal.verdict import show_verdict
    from defeater.reporting.text import literal
    from defeater.workflows.demo import demonstrate

    studies = demonstrate(folder, device)
    if as_json:
        print_json({"studies": {name: verdict.as_json() for name, verdict in studies}})
        return
    summary = []
    for name, verdict in studies:
        say()
        show_verdict(verdict)
        summary.append(literal(f"{verdict.outcome:5} {folder / name}: {verdict.details['claim']}", "bold"))
    say("", *summary, "")
    print(f"Check one: defeater verify {folder / name}\nRead it:   defeater report {folder / name}")
    print("Write your own: defeater init my-study")
