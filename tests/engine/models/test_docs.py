import re
from pathlib import Path


def test_the_examples_run_and_print_what_they_show(capsys):
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(program, {})
    assert re.search(r"# transformers \(cpu, (.*)", program)[1] in capsys.readouterr().out
