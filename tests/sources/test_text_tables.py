import csv
import io
from random import Random

import pytest

from tests.sources.tiny import write
from thinner.core.errors import DataError
from thinner.sources.options import DataOptions
from thinner.sources.text_tables import TextTable

pytest.importorskip("duckdb")
pytest.importorskip("pyarrow")

ROWS = [("good, very good", "1"), ('a "fine" café', "0"), ("#1 dull", "0")]
CLEAN = 'text,label\n"good, very good",1\n"a ""fine"" café",0\n#1 dull,0\n'


def read(folder, name, content, **options):
    table = TextTable([write(folder / name, content)], DataOptions.parse(**options))
    return [(*row, label) for row, label in zip(table.rows([*range(len(table))]), table.labels, strict=True)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("spaces.csv", CLEAN.replace("#1", "  \n#1")),
        ("title.csv", f"Reviews\n\n{CLEAN}"),
        ("padded title.csv", f"Text,\n,\n{CLEAN},\n\n"),
        ("joined [1].csv", CLEAN.replace("#1", "text,label\n#1")),
        ("semicolons.csv", 'sep=;\n Label ;TEXT\n1;good, very good\n0;"a ""fine"" café"\n0;#1 dull'),
        ("bare.tsv", 'id\tsentence\tlabel\n7\tgood, very good\t1\n8\ta "fine" café\t0\n9\t#1 dull\t0\n'),
        ("spaced.csv", CLEAN.replace("text,", "id, text, ").replace('\n"', '\n7, "').replace("#1", "8, #1")),
        ("copied.csv", f"```csv\n{CLEAN}```\n"),
        ("total.csv", f"{CLEAN}Total,1\n"),
        ("blank total.csv", f"{CLEAN}Grand Total:,\n,\n"),
        ("saved again.tsv", CLEAN),
        ("other name.csv", CLEAN.replace("text", "tweet")),
        (
            "lines.jsonl",
            '\ufeff{"text": "good, very good", "label": 1}\r\n\r\n'
            '{"Label": "0", "Text": "a \\"fine\\" caf\\u00e9"}\r\n{"text": "#1 dull", "label": 0, "id": 3}',
        ),
    ],
)
def test_every_spelling_gives_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_a_last_row_that_sums_nothing_is_a_sample(tmp_path):
    assert read(tmp_path, "a.csv", f"{CLEAN}total,0\n") == [*ROWS, ("total", "0")]


def test_one_column_of_prose_keeps_its_commas(tmp_path):
    assert read(tmp_path, "a.tsv", "text\ngood, very\nbad, very\n") == [("good, very", ""), ("bad, very", "")]


def test_apostrophes_never_quote(tmp_path):
    rows = read(tmp_path, "a.tsv", "text\tlabel\n'tis good\t1\nplain\t0\nthe dogs'\t1\n")
    assert rows == [("'tis good", "1"), ("plain", "0"), ("the dogs'", "1")]


def test_a_stray_quote_that_joins_rows_is_refused_until_stated(tmp_path):
    content = 'text\tlabel\n"open\t1\nplain\t0\nshut"\t1\n'
    with pytest.raises(DataError, match="--quote none"):
        read(tmp_path, "a.tsv", content)
    assert len(read(tmp_path, "a.tsv", content, quote="none")) == 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_stated(tmp_path, encoding):
    with pytest.raises(DataError, match="--encoding"):
        read(tmp_path, "a.csv", CLEAN.encode(encoding))
    assert read(tmp_path, "a.csv", CLEAN.encode(encoding), encoding=encoding) == ROWS


def test_pairs_and_named_columns(tmp_path):
    assert read(tmp_path, "a.csv", "question,sentence,label\nq,s,1\n") == [("q", "s", "1")]
    assert read(tmp_path, "b.csv", "a,b,c\nx,y,1\n", input_column="B", label_column="c") == [("y", "1")]


def test_rows_beyond_one_chunk_keep_their_order(tmp_path):
    rows = read(tmp_path, "a.csv", "text,label\n" + "".join(f"row {i},{i}\n" for i in range(5000)))
    assert rows == [(f"row {i}", str(i)) for i in range(5000)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,1\ngood, very,1\n", "more cells in line 3"),
        ("a.csv", "text,label\ngood, very,1\nfine,1\nbad,0\n", "more cells in line 2"),
        ("a.csv", "good,1\nbad,0\n", "--input-column"),
        ("a.csv", "id,label\n1,0\n2,1\n", "--input-column"),
        ("a.csv", "text,Text,label\na,b,1\n", "several columns"),
        ("a.csv", "text,label\nfine,1\n,0\n", "no text"),
        ("a.csv", "text,label\n", "no samples"),
        ("a.csv", "", "no samples"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("a.jsonl", "[1]\n", "no object in line 1"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(DataError) as caught:
        read(tmp_path, name, content)
    assert message in str(caught.value)


def test_a_cell_that_reads_like_a_name_is_no_header(tmp_path):
    content = "tweet,kind,polarity\ngood,news,1\nbad,review,0\ndull,text,0\n"
    with pytest.raises(DataError, match=r"header reads \['tweet', 'kind', 'polarity'\]"):
        read(tmp_path, "a.csv", content)
    rows = read(tmp_path, "a.csv", content, input_column="tweet", label_column="polarity")
    assert rows == [("good", "1"), ("bad", "0"), ("dull", "0")]
    rows = read(tmp_path, "a.csv", "tweet,label\ngood,1\nreview,class\n")
    assert rows == [("good", "1"), ("review", "class")]


def test_the_name_of_one_column_is_no_title(tmp_path):
    with pytest.raises(DataError, match="more cells in line 2"):
        read(tmp_path, "a.csv", "text\ngood, review\nbad, very\n")
    assert read(tmp_path, "a.csv", 'text\n"good, very"\nso; review\n') == [
        ("good, very", ""),
        ("so; review", ""),
    ]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_a_cell_as_long_as_a_book_is_read(tmp_path, separator):
    book = separator.join(["It was good, very good."] * 150_000)
    assert read(tmp_path, "a.csv", f'text,label\n"{book}",1\nbad,0\n') == [(book, "1"), ("bad", "0")]


def test_rows_of_another_kind_are_not_cut_to_the_first(tmp_path):
    with pytest.raises(DataError, match=r"line 2 .* another kind"):
        read(tmp_path, "a.jsonl", '{"text": "a"}\n{"premise": "b", "hypothesis": "c"}')


@pytest.mark.parametrize("delimiter", ";\t")
def test_commas_in_the_last_row_are_no_delimiter(tmp_path, delimiter):
    content = "text;label\ngood;1\nso, so, so;0\n".replace(";", delimiter)
    assert read(tmp_path, "a.csv", content) == [("good", "1"), ("so, so, so", "0")]


@pytest.mark.parametrize("cell", ["so, so", 'so "so"', "so\nso"])
def test_one_quoted_cell_far_down_is_found(tmp_path, cell):
    quoted = cell.replace('"', '""')
    rows = read(tmp_path, "a.csv", "text,label\n" + "good,1\n" * 5000 + f'"{quoted}",0\nbad,0\n')
    assert rows[5000:] == [(cell, "0"), ("bad", "0")]


def test_half_an_emoji_is_read(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"text": "good \\ud83d"}') == [("good ?", "")]


@pytest.mark.parametrize("seed", range(60))
def test_a_table_reads_alike_however_it_is_saved(tmp_path, seed):
    random = Random(seed)
    words = ["good", "review", "text", "label", "it's", "café", "so,", "so;", '"so"', "a|b", "#1", "12"]
    rows = [
        (" ".join(random.choices(words, k=random.randint(1, 4))), str(random.randrange(3)))
        for _ in range(random.randint(2, 70))
    ]
    spell = random.choice([str.upper, str.title, "{} ".format])
    order = random.sample(range(3), 3)
    table = [[spell(name) for name in ("text", "label", "id")], *([*row, n] for n, row in enumerate(rows))]
    table = [[row[column] for column in order] for row in table]
    for _ in range(random.randrange(3)):
        table.insert(random.randrange(len(table)), random.choice([[], ["", "", ""]]))
    title = random.choice([[], [["Film reviews"]], [["Reviews, all of them", "", ""], ["", "", ""]]])
    stream = io.StringIO()
    csv.writer(
        stream,
        delimiter=random.choice(",;\t|"),
        lineterminator=random.choice(["\n", "\r\n", "\r"]),
        quoting=random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows(title + table)
    content = stream.getvalue().encode(random.choice(["utf-8", "utf-8-sig"]))
    assert read(tmp_path, random.choice(["a.csv", "a.TSV"]), content) == rows
