import re
from pathlib import Path


def test_the_tutorials_client(site, llm, capsys, monkeypatch):
    page = (Path(__file__).parents[2] / "tutorials" / "serving.md").read_text()
    code = re.search(r"```python needs-server\n(.*?)```", page, flags=re.DOTALL)[1]
    assert "127.0.0.1:8000" in code
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(code.replace(":8000", f":{site.port}").replace('"smol"', '"owner/base"'), {})
    assert capsys.readouterr().out == llm.generate("Once upon a time", raw=True, max_new_tokens=40).text
