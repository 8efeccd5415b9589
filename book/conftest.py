"""Give each notebook one more cell under nbval, which moves every control of its explorers.

It runs in the chapter's own kernel, so the widgets are tested without a second run of the book.
"""

import nbformat
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, IPyNbFile) and report.result:
        outputs = [output for item in report.result for output in item.cell.outputs]
        texts = [output.get("data", {}).get("text/plain", "") for output in outputs]
        num_shown = sum(text.startswith("Explorer (") for text in texts)
        source = f"from support.audit import move_all_controls\nmove_all_controls({num_shown})"
        cell = nbformat.v4.new_code_cell(source, execution_count=1)
        last = report.result[-1]
        report.result.append(
            IPyNbCell.from_parent(
                collector,
                name="Explorers",
                cell_num=last.cell_num + 1,
                cell=cell,
                options=last.options,
            )
        )
    return report
