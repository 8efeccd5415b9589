"""Under nbval, give each notebook cells that draw its explorers' frames and move their controls.

They run in the chapter's own kernel, so neither the site nor the widgets need a second run.
"""

import sys
from pathlib import Path

import nbformat
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile

sys.path.insert(0, str(Path(__file__).parent))

import frames  # noqa: E402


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
        watch, save = frames.extra_cells(collector.path)
        report.result.insert(0, extra("Watch", watch))
        report.result += [extra("Frames", save), extra("Explorers", audit)]
    return report
