"""`voxconv selftest`."""

import time
from typing import Annotated, Any

import typer

from voxconv._backends import BACKEND_NAMES, backend_status, find_backend
from voxconv._tables import format_table
from voxconv._tools.cli import flags
from voxconv._tools.cli.common import JsonFlag, print_json, progress_bar
from voxconv._tools.cli.info import versions
from voxconv._tools.selftest import NOT_RUN, RIGHT, WRONG, trials

MAX_LISTED = 8  # After a fault on a GPU, every later kernel fails too.


def selftest(
    backend: Annotated[
        list[str] | None,
        flags.option("Only this one. Repeatable. The default is all that are here."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Run every kernel that this machine can, and judge each by the reference."""
    start = time.perf_counter()
    names = list(dict.fromkeys(map(str.lower, backend or ())))
    for name in names:
        find_backend(name, None).describe()
    results: dict[str, dict[str, Any]] = {}
    for name in names or BACKEND_NAMES:
        is_available, detail = backend_status(name)
        results[name] = {"available": is_available, "detail": detail, "trials": {}}
    work = [(n, *each) for n in results if results[n]["available"] for each in trials(n).items()]
    with progress_bar(len(work)) as progress:
        for done, (name, title, trial) in enumerate(work):
            progress(f"{name}: {title}", done)
            results[name]["trials"][title] = trial()._asdict()

    outcomes = [each["outcome"] for own in results.values() for each in own["trials"].values()]
    is_ok = RIGHT in outcomes and WRONG not in outcomes
    seconds = time.perf_counter() - start
    report = {"ok": is_ok, "seconds": seconds, "versions": versions(), "backends": results}
    if json:
        print_json(report)
    else:
        print(_summary(report))
    raise typer.Exit(0 if is_ok else 1)


def _summary(report: dict[str, Any]) -> str:
    rows, notes = [], []
    for name, own in report["backends"].items():
        outcomes = [each["outcome"] for each in own["trials"].values()]
        counts = [f"{outcomes.count(o)} {o}" for o in (RIGHT, WRONG, NOT_RUN) if o in outcomes]
        rows.append((name, ", ".join(counts) or "unavailable", own["detail"]))
        for outcome in (WRONG, NOT_RUN):
            found = [(t, each) for t, each in own["trials"].items() if each["outcome"] == outcome]
            notes += [f"{outcome}: {name}, {t}: {each['detail']}" for t, each in found[:MAX_LISTED]]
            if len(found) > MAX_LISTED:
                notes.append(f"and {len(found) - MAX_LISTED} more, which --json lists")
    installed = "; ".join(f"{name} {each}" for name, each in report["versions"].items() if each)
    verdict = f"{'PASSED' if report['ok'] else 'FAILED'} in {report['seconds']:.0f} s"
    return "\n\n".join(filter(None, (installed, format_table(rows), "\n".join(notes), verdict)))
