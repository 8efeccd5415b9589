"""Under nbval, give each notebook one more cell, which moves its explorers' controls.

With --twice, the chapter's cells then run again, last first, and must give the same outputs.
"""

import sys
from pathlib import Path

import nbformat
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile

sys.path.insert(0, str(Path(__file__).parent))

import frames  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--twice", action="store_true", help="run each cell of the book again")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, IPyNbFile) and report.result:
        last = report.result[-1]

        def extra(name, source):
            cell = nbformat.v4.new_code_cell(source, execution_count=1)
            place = {"name": name, "cell_num": last.cell_num + 1}
            return IPyNbCell.from_parent(collector, cell=cell, options=last.options, **place)

        outputs = [output for item in report.result for output in item.cell.outputs]
        num_shown = sum(map(frames.is_explorer, outputs))
        audit = f"from support.audit import move_all_controls\nmove_all_controls({num_shown})"

        def again(item):
            same = {"cell": item.cell, "cell_num": item.cell_num, "options": item.options}
            return IPyNbCell.from_parent(collector, name=f"{item.name} again", **same)

        # In this order, a cell meets every name that a later one has changed.
        repeats = [*map(again, reversed(report.result))] * collector.config.getoption("twice")
        report.result += [extra("Explorers", audit), *repeats]
    return report
