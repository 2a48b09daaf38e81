import csv

import pyarrow as pa

from ruleagent.logs.formats.writing import with_formulas_escaped, write_file


def test_only_the_cells_of_a_slice_decide_its_quotes_and_its_formulas(tmp_path):
    texts = ['=a,"b', "", "=1+1", None, "-5", "a,b", ""]
    table = pa.table({"text": texts, "number": [9, 0.0, -0.0, 0.0, None, 0.0, 0.0]}).slice(1)
    assert with_formulas_escaped(table)["text"].to_pylist() == ["", "'=1+1", None, "-5", "a,b", ""]
    file = tmp_path / "out.csv"
    assert write_file([table], file)
    rows = list(csv.reader(file.read_text().splitlines()))
    assert rows[1:] == [["", "0.0"], ["=1+1", "-0.0"], ["", "0.0"], ["-5", ""], ["a,b", "0.0"], ["", "0.0"]]
    assert not write_file([table.slice(2)], file)
