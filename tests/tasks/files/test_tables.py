import csv
import datetime
import io
import random
from pathlib import Path

import openpyxl
import pytest

from trainersmith import read_dataset
from trainersmith.errors import DataError, SettingError

CLEAN = "id,text,score\n1,Café déjà vu,0.5\n2,Plain words,1.25\n"
ROWS = [{"id": 1, "text": "Café déjà vu", "score": 0.5}, {"id": 2, "text": "Plain words", "score": 1.25}]
AL = {"name": "al", "colour": "red"}


def read(content, name="data.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(name, **options).to_list()


ORDINARY = {
    **{name: CLEAN.encode(name) for name in ("latin-1", "cp1252", "utf-16", "utf-8-sig")},
    "utf-16-be with a mark": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "My export\n" + CLEAN,
    "padded title": "My export,,\n,,\n" + CLEAN,
    "title as wide as the table": "Reviews, March, 2024\n\n" + CLEAN,
    "title that names a column": "Text\n" + CLEAN,
    "details above": "Exported:,2024-01-02\nRows:,2\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas on rows alone": CLEAN.replace("5\n", "5,,\n"),
    "empty first column": "".join("," + line for line in CLEAN.splitlines(True)),
    "rows of commas": CLEAN.replace("\n2", "\n,,\n\n2") + ",,\n",
    "typed header": CLEAN.replace("id,text,score", "ID, Text, score"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "two files joined": CLEAN.replace("\n2", "\n\ufeffid,text,score\n2"),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_an_ordinary_file_gives_the_clean_rows(form):
    assert read(ORDINARY[form]) == ROWS


@pytest.mark.parametrize("column", ["text", "note"])
def test_text_stays_as_it_was_written(column):
    cells = ["NA", "null", "007", "2024-01-02", "True", "1e3", " padded ", "nan"]
    assert read(f"{column}\n" + "\n".join(cells)) == [{column: cell} for cell in cells]


def test_identifiers_and_texts_of_digits_are_not_numbers():
    rows = read("zip,text,card\n007,12,1234567890123456789012\n100,13,1\n")
    assert rows[0] == {"zip": "007", "text": "12", "card": "1234567890123456789012"}
    assert read("zip,n\n007,\n", column_types={"zip": "int", "n": "float"}) == [{"zip": 7, "n": None}]


def test_a_late_cell_decides_the_type_of_its_whole_column(caplog):
    rows = read("a,b\n" + "1,1\n" * 3000 + "1.5,few\n")
    assert rows[0] == {"a": 1.0, "b": "1"} and isinstance(rows[0]["a"], float)
    assert "'few' in column 'b'" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_is_found_past_a_long_ascii_start(encoding):
    content = "text\n" + "a" * 2**22 + "\nLe café est déjà prêt\n"
    assert read(content.encode(encoding))[-1] == {"text": "Le café est déjà prêt"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("cell", ["€5", "über €5 one über", "café", "“déjà vu”", "20°"])
def test_a_short_file_is_read_in_its_own_encoding(cell, encoding):
    assert read(f"text\n{cell}".encode(encoding)) == [{"text": cell}]


def test_an_encoding_that_was_guessed_is_named_and_one_that_was_given_must_fit(caplog):
    content = "text\nПривет мир\n".encode("cp1251")
    assert read(content, encoding="cp1251") == [{"text": "Привет мир"}] and not caplog.text
    read(content)
    assert "read as cp1252" in caplog.text
    with pytest.raises(DataError, match="isn't utf-8 text"):
        read(content, encoding="utf-8")
    with pytest.raises(DataError, match="`encoding`"):
        read(CLEAN.encode("utf-16")[:-1])


def test_uneven_rows_keep_their_order_and_their_quoted_lines():
    rows = read('text,n,note\n"a\r\nb",1,x\n"c,\n\nd"\n\ne,3,y,,\n5" f,4\ng,5,z')
    expected = [("a\nb", 1, "x"), ("c,\n\nd", None, ""), ("e", 3, "y"), ('5" f', 4, ""), ("g", 5, "z")]
    assert [tuple(row.values()) for row in rows] == expected


def test_typed_spaces_are_dropped_only_outside_quotes():
    assert read('id, text\n1, "a, ""b"", c"\n2,  d\n') == [{"id": 1, "text": 'a, "b", c'}, {"id": 2, "text": "d"}]


def test_every_row_that_is_left_out_or_filled_is_counted(caplog):
    read("Title\n" + CLEAN + ",,\n,,\n3,short\n")
    for note in ("1 lines above the header", "2 empty rows", "1 short rows"):
        assert note in caplog.text


@pytest.mark.parametrize(
    ("content", "message", "options", "first"),
    [
        ("a;b\n1,234;x\n", "'1,234'.*`decimal`", {"decimal": ","}, {"a": 1.234, "b": "x"}),
        ("a;b\n1,234;x\n", "`decimal`", {"decimal": "."}, {"a": 1234, "b": "x"}),
        ("a,b;c\nx,y;z\n", "`delimiter`", {"delimiter": ";"}, {"a,b": "x,y", "c": "z"}),
        ("text\nHello, you\nBye, you\n", "line 2.*`delimiter`", {"delimiter": "\t"}, {"text": "Hello, you"}),
        ("fine,1\nbad,0\n", "`column_names`", {"column_names": ["text", "label"]}, {"text": "fine", "label": 1}),
        ("2023,2024\n5,6\n", "header_line=1", {"header_line": 1}, {"2023": 5, "2024": 6}),
        ('text,n\n"Hi" he said,1\n', "line 2.*quote_char", {"quote_char": ""}, {"text": '"Hi" he said', "n": 1}),
        ("a\tb\n2\t1.500\n", "'1.500'.*`decimal`", {"decimal": ","}, {"a": 2, "b": 1500}),
        ('a,b\n2,"1,500"\n', "'1,500'.*`decimal`", {"decimal": "."}, {"a": 2, "b": 1500}),
        ('a,b\n2,"1,2"\n', "'1,2'.*`column_types`", {"column_types": {"b": "text"}}, {"a": 2, "b": "1,2"}),
        (CLEAN.encode("utf-16-le"), "`encoding`", {"encoding": "utf-16-le"}, ROWS[0]),
        ("Export,\nname,colour\nal,red\n", "line 1 and line 2.*`header_line`", {"header_line": 2}, AL),
        ("Who,,What\nname,x,colour\nal,1,red\n", "line 1 and line 2", {"header_line": 2}, AL | {"x": 1}),
        ("kind,field\nimage,text\n", "line 1 and line 2", {"header_line": 1}, {"kind": "image", "field": "text"}),
        ("a,a\nx,y\n", "two columns", {"header_line": 1, "column_names": ["a", "b"]}, {"a": "x", "b": "y"}),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_settles_it(content, message, options, first):
    with pytest.raises(DataError, match=message):
        read(content)
    assert read(content, **options)[0] == first


@pytest.mark.parametrize("content", ["", "\n\n", "id,text\n", "id,text\n,\n"])
def test_a_file_without_rows_is_refused(content):
    with pytest.raises(DataError, match="no rows"):
        read(content)


@pytest.mark.parametrize("options", [{"delimiter": ";;"}, {"encoding": "nope"}, {"column_types": {"idd": "int"}}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(SettingError, match=next(iter(options))):
        read(CLEAN, **options)


@pytest.mark.parametrize("seed", range(6))
def test_any_table_survives_any_way_of_saving_it(seed):
    rng = random.Random(seed)
    words = [
        "café",
        "déjà vu",
        "NA",
        "007",
        "one, two",
        "this; that",
        'said "no"',
        "two\nlines",
        "a|b",
        "plain",
        "über",
    ]
    makers = {
        "text": lambda: " ".join(rng.choices(words, k=rng.randint(1, 5))),
        "remark": lambda: "the " + rng.choice(words),
        "count": lambda: rng.randint(-999, 999),
        "score": lambda: rng.randint(-400, 400) / 4 + 0.03125,
    }
    for _ in range(20):
        names = rng.sample(list(makers), rng.randint(2, 4))
        rows = [{name: makers[name]() for name in names} for _ in range(rng.randint(2, 12))]
        delimiter, margin = rng.choice(",;\t|"), [""] * rng.randint(0, 2)
        mark = rng.choice(".,") if delimiter == ";" else "."
        file = io.StringIO()
        quoting, ending = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), rng.choice(["\n", "\r\n"])
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=ending)
        writer.writerows(rng.choice([[], [["Export"]], [["Export"] + [""] * (len(names) - 1), []]]))
        writer.writerow([rng.choice(["text", "Text", "TEXT "]) if name == "text" else name for name in names] + margin)
        for row in rows:
            writer.writerow([str(v).replace(".", mark) if isinstance(v, float) else v for v in row.values()] + margin)
            writer.writerows([[""] * len(names)] * (rng.random() < 0.2))
        content = file.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        assert read(content) == rows, content


@pytest.mark.parametrize("name", ["data.csv", "data.jsonl", "data.json"])
def test_a_damaged_file_gives_rows_or_a_data_error(name):
    rng = random.Random(0)
    clean = CLEAN if name == "data.csv" else '[{"text": "a", "n": [1, 2]},\n{"text": "é", "n": [3], "m": {"k": 1}}]'
    outcomes = set()
    for _ in range(120):
        content = bytearray(clean.encode())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(content))
            content[start : start + rng.randint(0, 3)] = bytes(rng.choices(b'",;\n\r\t\0{}[]:1.e-\\ \xff\xc3', k=2))
        try:
            outcomes.add(bool(read(bytes(content), name)))
        except DataError as error:
            assert name in str(error)
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("row", "message"),
    [('"Hi" he said,3', "line 6: .*quote"), ('x,"never closed', "line 6: .*quote"), ("x,3,4", "line 6 has 3 cells")],
)
def test_a_faulty_row_is_named_by_its_place(row, message):
    with pytest.raises(DataError, match=message):
        read(f'text,n\n"two\nlines",1\n\nplain,2\n{row}\nlast,4\n')


@pytest.mark.parametrize(
    ("cell", "value"),
    [("NA", None), ("NaN", None), (" n/a ", None), ("1,234.5", 1234.5), ("−3", -3), ("1e−2", 0.01), ("+4", 4)],
)
@pytest.mark.parametrize("options", [{}, {"column_types": {"x": "float"}}])
def test_one_unusual_number_leaves_its_column_numeric(cell, value, options):
    assert read(f'id,x\n1,2.5\n2,"{cell}"\n', **options) == [{"id": 1, "x": 2.5}, {"id": 2, "x": value}]


@pytest.mark.parametrize("cells", [["NA", "null"], ["101 202", "303 404"], ["NA", "DE"], ["1.2.3", "4.5.6"]])
def test_what_only_resembles_numbers_stays_text(cells):
    assert [row["x"] for row in read("id\tx\n" + "".join(f"1\t{cell}\n" for cell in cells), "a.tsv")] == cells


@pytest.mark.parametrize(("row", "values"), [("2,5\t1.500", [2.5, 1500]), ("2.5\t1.500", [2.5, 1.5])])
def test_the_other_columns_settle_a_decimal_mark(row, values):
    assert read(f"a\tb\n{row}\n", "a.tsv") == [dict(zip("ab", values, strict=True))]


def column(cells, delimiter=","):
    return [row["x"] for row in read(f"id{delimiter}x\n" + "".join(f'1{delimiter}"{cell}"\n' for cell in cells))]


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["$17.25", "$3.50"], ",", [17.25, 3.5]),
        (["$1,500", "-$2", "($3)", "4", ""], ",", [1500, -2, -3, 4, None]),
        (["17,25 €", "1.003,50 €"], ";", [17.25, 1003.5]),
        (["2.50", "(3.25)"], ",", [2.5, -3.25]),
        (["12.5%", "-3%"], ",", [0.125, -0.03]),
        (["1.5", "?", "#DIV/0!"], ",", [1.5, None, None]),
        (["0.5", "12E3"], ",", [0.5, 12000]),
        (["2", "2.0", "1.50", "0.0", "-0.0"], ",", [2, 2, 1.5, 0, 0]),
    ],
)
def test_numbers_are_read_as_spreadsheets_show_them(cells, delimiter, values):
    assert column(cells, delimiter) == values


@pytest.mark.parametrize("cells", [["1.1", "1.10", "1.2"], ["12E3"], ["12000", "12E3", "7"], ["$5", "€5"]])
def test_values_that_differ_stay_different(cells):
    assert column(cells) == cells


@pytest.mark.parametrize(
    ("footer", "count"),
    [("Total,7\n", 1), ("Total (3 rows),7\n", 1), ("GRAND TOTAL:,$7.00\n,\n", 1), ("Mean,2.3\nSource: us,\n", 2)],
)
def test_totals_are_refused_by_name_and_counted_once_they_are_left_out(footer, count, caplog):
    content = "name,n\na,1\nb,2\nc,4\n" + footer
    with pytest.raises(DataError, match=rf"{footer[:4]}.*`footer_rows={count}`"):
        read(content)
    assert [row["n"] for row in read(content, footer_rows=count)] == [1, 2, 4]
    assert f"{count} rows at the end were left out" in caplog.text
    assert len(read(content, footer_rows=0)) == 3 + count


def test_a_word_like_total_is_data_where_other_rows_have_it_too():
    assert len(read("sex,n\n" + "Total,3\nMale,1\nFemale,2\n" * 2 + "Total,3\n")) == 7


@pytest.mark.parametrize(
    "cells", [['"Great" film', "plain"], ['"Great', "plain", 'film"'], ['"Great"', "plain", "dull"], ['"', "a", '5" b']]
)
@pytest.mark.parametrize("is_first", [True, False])
def test_quotes_that_are_part_of_a_tsv_cell_stay_as_written(cells, is_first):
    lines = [("text", "label"), *((cell, "1") for cell in cells)]
    content = "".join("\t".join(line if is_first else line[::-1]) + "\n" for line in lines)
    assert read(content, "a.tsv") == [{"text": cell, "label": 1} for cell in cells]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("cell", ['"Great" film', "two\nlines", "a\tb\nc"])
def test_a_tsv_that_a_program_quoted_gives_its_cells(cell, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter="\t", quoting=quoting).writerows([("n", "text", "m"), (1, cell, 2), (3, "plain", 4)])
    assert [row["text"] for row in read(file.getvalue(), "a.tsv")] == [cell, "plain"]


def test_a_quote_that_may_join_the_rows_of_one_column_is_refused():
    with pytest.raises(DataError, match="quote_char"):
        read('text\n"Great\nfilm"\n', "a.tsv")


@pytest.mark.parametrize("header", ["name", "name,", "name,,", "name,colour", "name,colour,"])
@pytest.mark.parametrize("rows", ["al,red,x\nbo,blue,y\n", "al,red,1\nbo,blue,2\n", "al,text,1\nbo,image,2\n"])
def test_a_header_that_is_narrower_than_its_rows_is_never_dropped(header, rows):
    with pytest.raises(DataError, match="`header_line`"):
        read(f"{header}\n{rows}")


def test_a_row_of_units_is_refused():
    with pytest.raises(DataError, match=r"line 2.*units"):
        read("name,weight,site\n,kg,\nal,70,x\nbo,80,y\n")


def test_a_setting_that_the_format_would_ignore_is_refused():
    with pytest.raises(SettingError, match="`decimal` has no effect"):
        read('{"a": "1,5"}', "a.jsonl", decimal=",")


def test_what_a_workbook_holds_as_text_stays_text():
    book = openpyxl.Workbook()
    for row in [["part", "price", "n"], ["1.10", "$17.25", 1], ["1.2", "$3.50", "2"]]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read_dataset("a.xlsx").to_dict() == {"part": ["1.10", "1.2"], "price": [17.25, 3.5], "n": [1, 2]}


def test_a_workbook_is_read_like_a_table():
    book = openpyxl.Workbook()
    day = datetime.date(2024, 1, 2)
    for row in [["Export"], [], ["ID", "Text", "zip", "x", "day"], [1, 'a, "b"', "007", 1.234, day], [2, 12, "100"]]:
        book.active.append(row)
    book.create_sheet("Empty")
    rows = [
        {"id": 1, "text": 'a, "b"', "zip": "007", "x": 1.234, "day": "2024-01-02"},
        {"id": 2, "text": "12", "zip": "100", "x": None, "day": ""},
    ]
    book.save(file := io.BytesIO())
    assert read(file.getvalue(), "a.xlsx") == read(file.getvalue(), "a.xlsx", decimal=",") == rows
    with pytest.raises(DataError, match=r"a\.xlsx can't be read"):
        read(file.getvalue()[:-50], "a.xlsx")

    book.create_sheet("Notes").append(["text"])
    book.save(file := io.BytesIO())
    with pytest.raises(DataError, match=r"\['Sheet', 'Notes'\]. Choose one with `field`"):
        read(file.getvalue(), "a.xlsx")
    assert read(file.getvalue(), "a.xlsx", field="Sheet") == rows
