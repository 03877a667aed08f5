"""Local files give the same rows however people save them, or an error that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import socket
from unittest.mock import patch

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from byte_tokens import byte_tokenizer, decoded, evaluation_windows
from hub_standin import made_up, parquet
from hypothesis import given
from hypothesis import strategies as st

from distquant.config import DataOptions
from distquant.data import calibration_rows, files, is_local, json_rows
from distquant.errors import UserError

TEXTS = ["Hello, café", "NA", "007", "2024-01-02", "null"]
CSV = '1,"Hello, café"\n2,NA\n3,007\n4,2024-01-02\n5,null\n'
RECORDS = [{"id": f"row{n}", "text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
INDENTED_ROWS = "".join(json.dumps(record, indent=2) for record in RECORDS)
CLEAN = {
    "jsonl": JSONL.encode(),
    "json": json.dumps(RECORDS, indent=2).encode(),
    "txt": "\n".join(TEXTS).encode(),
    "csv": f"id,text\n{CSV}".encode(),
    "parquet": parquet(text=TEXTS),
}
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    # A .zst file may hold several frames, and some readers stop after the first.
    ".zst": lambda data: zstandard.compress(data[:9]) + zstandard.compress(data[9:]),
}


@pytest.fixture
def read(tmp_path):
    """`read(name, content)` saves a file, and returns the texts that calibration reads from it."""

    def read(name, content, **options):
        file = tmp_path / name
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        rows = calibration_rows(
            DataOptions(data=str(file), seq_len=10**6, **options), byte_tokenizer
        )
        return decoded(rows)

    return read


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("kind", CLEAN)
def test_every_format_and_compression(read, kind, packing, tmp_path, monkeypatch, capfd):
    hosts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: hosts.append(host))
    name = f".my [1] *?::rows.v2.{kind}{packing}".upper()
    assert read(name, PACKERS[packing](CLEAN[kind]), samples=5) == TEXTS
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert not hosts
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("packing", ["", ".gz"])
@pytest.mark.parametrize("kind", ["jsonl", "json", "txt", "csv"])
def test_saved_on_windows(read, kind, packing):
    content = b"\xef\xbb\xbf" + CLEAN[kind].replace(b"\n", b"\r\n\r\n")
    assert read(f"a.{kind}{packing}", PACKERS[packing](content)) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        "id;text\n1;Hello, café\n2;NA\n3;007\n4;2024-01-02\n5;null",
        "id\tText \n1\tHello, café\n2\tNA\n\t\n3\t007\n4\t2024-01-02\n5\tnull\n",
        'id, text\n1, "Hello, café"\n2, NA\n3, 007\n4, 2024-01-02\n5, null\n',
        f"sep=,\nid,text\n{CSV}",
        f"Calibration rows\nExported by me, 2024\n\nid,text\n{CSV},\n",
        f"Content,\n,\nid,text\n{CSV}",
        f"My reviews\nid,Review\n{CSV}",
        f",text\n{CSV}",
        "Details,,Values\nid,text,n\n" + CSV.replace("\n", ",1\n"),
        "id,text,\n" + CSV.replace("\n", ",\n"),
        "text\n" + "\n".join(TEXTS),
        "```csv\ntext\n" + "\n".join(TEXTS) + "\n```\nAnything else?\n",
        f"Here it is:\n\n~~~\nid,text\n{CSV}~~~\n",
        'My reviews\n\nreview\n"Hello, café"\n' + "\n".join(TEXTS[1:]),
    ],
)
def test_csv_layouts(read, content):
    assert read("a.csv", content) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", JSONL),
        ("a.json", JSONL.replace("\n", "\n\ufeff")),
        ("a.json", "\n" + "\n\n".join(map(json.dumps, TEXTS))),
        ("a.jsonl", JSONL.replace('"text"', '"Text"', 2)),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}, indent=1)),
        ("a.json", json.dumps({"id": [1, 2, 3, 4, 5], "text": TEXTS})),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("a.jsonl", '{"text": null}\n{"text": NaN}\n{}\n\ufeff' + JSONL),
        ("a.jsonl", JSONL.replace('"text"', '"review"')),
    ],
)
def test_json_layouts(read, name, content):
    assert read(name, content) == TEXTS


def test_values_are_kept_whole(read):
    long = "word " * 40_000
    assert read("a.csv", f'text,n\n"a ""b""\nc",1\n{long},2\n') == ['a "b"\nc', long]
    assert read("a.csv", "id,text\n1,12\n2,1.50\n") == ["12", "1.50"]
    assert read("a.jsonl", '{"text": "a"}\n{"text": 1.50}\n{"text": 7}') == ["a", "1.50", "7"]
    assert read("a.txt", "a\u2028b\x0cc\n d \n") == ["a\u2028b\x0cc", " d "]


def test_choosing_the_column(read):
    assert read("a.csv", "Title, Summary \na,b\n", column=" summary") == ["b"]
    assert read("a.jsonl", '{"title": "a", "Article": "b"}') == ["b"]
    reviews = "review,kind\nso good,text\nso bad,text\n"
    assert read("a.csv", reviews, column="review") == ["so good", "so bad"]
    with pytest.raises(UserError, match=r"which column.*`review`, `kind`"):
        read("a.csv", "review,kind\nso good,text\nso bad,video\n")


def test_a_row_without_the_column_gets_a_warning(read, caplog):
    assert read("a.jsonl", '{"text": "a"}\n{"body": "b"}\n') == ["a"]
    assert "row 2 has no `text`" in caplog.text


def test_a_choice_that_the_file_cannot_honour_is_refused(read):
    for key in ("split", "data_config", "column"):
        with pytest.raises(UserError, match=f"--{key.replace('_', '-')} dev can't be honoured"):
            read("a.txt", "a", **{key: "dev"})
    assert read("wiki.valid.txt", "a", split="validation", column="text") == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        *((f"a.{kind}", "", None, "has no text") for kind in ("jsonl", "json", "txt", "csv")),
        ("a.json", "[]", None, "has no text"),
        ("a.csv", "id,text\n", None, "has no text"),
        ("a.txt", " \n\n", None, "has no text"),
        ("a.parquet", parquet(text=pa.array([], pa.string())), None, "has no text"),
        ("a.jsonl", JSONL, "body", "no column `body`.*--column.*`id`, `text`"),
        ("a.csv", CLEAN["csv"], "body", "no column `body`.*--column.*`id`, `text`"),
        ("a.csv", "title,summary\na b,c d\n", None, "which column.*`title`, `summary`"),
        ("a.csv", "id\n1\n2\n", None, "which column.*`id`"),
        ("a.jsonl", "// rows\n" + JSONL, None, "line 1.*no comments"),
        ("a.csv", "text,text\na,b\n", None, "two columns named `text`"),
        ("a.csv", "It rained all day.\nThen it stopped.\n", None, r"no header row.*\.txt"),
        ("a.csv", "id,text\n1,Hello, world\n2,Bye, now\n", None, "line 2 has 3 cells.*quotes"),
        ("a.csv", "id,text,\n1,Hello, world\n", None, "line 2 has 3 cells.*quotes"),
        ("a.csv", "text,tag\nHi,a\nHello, world,\n", None, "line 3 has 3 cells.*quotes"),
        ("a.csv", "text,tag\nHello, world,\nHi,a\n", None, "line 2 has 3 cells.*quotes"),
        ("a.csv", "text,tag\nHello, world,\n", None, "line 2 has 3 cells.*quotes"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', None, "quoted cell in the row at line 3"),
        ("a.jsonl", JSONL + '\n{"text": "cut', None, "not valid JSON at line 7"),
        ("a.json", '\n[\n{"text": "a"},\n{text}]', None, "not valid JSON at line 4"),
        ("a.jsonl", '{"source": "a forum", "turns": ["Hi", "Ho"], "n": [1]}', None, "which column"),
        ("a.jsonl", '{"text": ["a", "b"]}\n' * 2, None, "row 1 holds a list of strings, not text"),
        ("a.jsonl", JSONL + '{"text": "cut\n' + JSONL, None, "line 6, column 10.*Unterminated"),
        ("a.jsonl", JSONL.replace("\n", ",\n"), None, "line 1, column 43.*trailing commas"),
        ("a.jsonl", CLEAN["json"], None, r"line 1.*one list of rows as \.json"),
        ("a.jsonl", INDENTED_ROWS, None, "line 1.*one whole row a line"),
        ("a.json", INDENTED_ROWS, None, "line 4.*Extra data.*one whole row a line"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}\n]', None, "line 3.*Expecting ','"),
        ("a.jsonl", f"```json\n{JSONL}```", None, "line 1.*Markdown code fence"),
        ("a.jsonl", JSONL + "[" * 100_000, None, "line 6 is nested over 100 deep"),
        ("a.parquet", parquet(text=[1, 2]), None, "holds a number, not text"),
        ("a.jsonl", '{"text": "\\ud83d"}', None, "row 1 holds half of a Unicode"),
        ("a.txt", "café".encode("cp1252"), None, "not UTF-8.*Save it as UTF-8"),
        ("a.csv", "text\nabc".encode("utf-16"), None, "not UTF-8"),
        ("a.json", JSONL.encode("utf-16"), None, "not UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16"), None, "not UTF-8"),
        ("a.txt", "abc".encode("utf-16"), None, "not UTF-8"),
        ("a.jsonl", gzip.compress(CLEAN["jsonl"]), None, r"if it is compressed.*\.gz"),
        ("a.jsonl.gz", gzip.compress(CLEAN["jsonl"])[:-30], None, r"a\.jsonl\.gz.*damaged"),
        ("a.txt.zst", zstandard.compress(CLEAN["txt"] * 99)[:-9], None, "damaged"),
        ("a.txt.zst", "not compressed", None, "damaged"),
        ("a.parquet", CLEAN["parquet"][:-20], None, "damaged"),
        ("a.xlsx", "PK", None, r"format of .*a\.xlsx.*\.jsonl"),
    ],
    # No bytes in an id: gzip's hold the time, and every process must collect the same ids.
    ids=lambda value: "bytes" if isinstance(value, bytes) else repr(value)[:24],
)
def test_bad_files(read, name, content, column, message):
    with pytest.raises(UserError, match=message):
        read(name, content, column=column)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("kind", ["txt", "csv", "jsonl", "json"])
@pytest.mark.parametrize("read_tokens", [calibration_rows, evaluation_windows])
def test_utf16_without_a_byte_order_mark_is_refused(read_tokens, kind, encoding, tmp_path):
    # An accent would not decode as UTF-8, and the file would be refused for that.
    text = CLEAN[kind].decode().replace("é", "e")
    file = tmp_path / f"a.{kind}"
    file.write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=r"NUL character.*probably UTF-16.*Save it as UTF-8"):
        read_tokens(DataOptions(data=str(file), samples=1, seq_len=8), byte_tokenizer)


def test_an_escaped_nul_in_json_is_text(read):
    assert read("a.jsonl", json.dumps({"text": "a\0b"})) == ["a\0b"]


def test_a_value_or_a_line_that_is_too_long_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(json_rows, "MAX_VALUE_CHARACTERS", 100)
    with pytest.raises(UserError, match=r"too large.*one object a line"):
        read("a.json", json.dumps({"text": TEXTS * 9}, indent=1))
    with pytest.raises(UserError, match=r"too large.*one object a line"):
        read("a.json", json.dumps(["a", "b" * 200]))
    assert len(read("a.json", json.dumps(TEXTS * 9))) == 45
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match="a line of over 100 characters"):
        read("a.txt", "a" * 101)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ('{"text": NaN}]', "Unexpected symbol 'N' at 20.*null"),
        ('{"text": "a\tb"}]', "control character, near .*a.tb"),
        ('{"text": "cut', "not valid JSON.*Incomplete"),
        ('{"text": "c"}', "not valid JSON.*Incomplete"),
        ("", "not valid JSON.*Incomplete"),
        ('"c"] ["d"]', "Additional data"),
        ('{"text": "\\ud83d"}]', "row 3 holds half of a Unicode"),
        ("[" * 100_000, "a row is nested over 100 deep"),
    ],
    ids=lambda value: value[:16],
)
def test_faults_in_a_streamed_list(read, monkeypatch, ending, message):
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", 10)
    with pytest.raises(UserError, match=message):
        read("a.json", '["a", "b", ' + ending)


def test_files_are_told_from_hub_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for data in ("pileval", "CNN-DailyMail", "allenai/c4", "a/b-v1.5", "hf://datasets/a/b.json"):
        assert not is_local(data)
    for data in ("foo/cal.jsonl", "cal.CSV", "cal.txt.gz", "./cal", "a/b/c", "my rows"):
        assert is_local(data)
        with pytest.raises(UserError, match=r"no file .* Check the path"):
            calibration_rows(DataOptions(data=data), byte_tokenizer)
    with pytest.raises(UserError, match="folder has no data file"):
        evaluation_windows(DataOptions(data="folder"), byte_tokenizer)


@pytest.mark.parametrize("kind", ["jsonl", "txt", "csv"])
def test_only_the_start_of_a_huge_file_is_read(tmp_path, kind):
    rows = made_up("row", 1000)
    file = tmp_path / f"a.{kind}"
    with file.open("w") as stream:
        if kind == "csv":
            stream.write("text\n")
        for row in rows:
            line = json.dumps(row) if kind == "jsonl" else row
            stream.write(f"{line}\n")
        stream.truncate(8 << 30)  # The rest is one endless line, which is an error to read.
    options = DataOptions(data=str(file), samples=4, seq_len=5)
    assert calibration_rows(options, byte_tokenizer) == [
        list(f"row {n}".encode()) for n in range(4)
    ]
    assert evaluation_windows(options, byte_tokenizer)[0] == list(b"row 0")


@pytest.mark.parametrize("opening", ["[", '{"version": 1.5, "name": "a [b]", "data": ['])
@pytest.mark.parametrize("indent", [None, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_only_the_start_of_a_huge_json_document_is_read(tmp_path, opening, indent):
    texts = made_up("row", 1200, 1000)
    rows = [{"text": text} for text in texts]
    file = tmp_path / "a.json"
    with file.open("w") as stream:
        stream.write(opening + json.dumps(rows, indent=indent)[1:-1])
        stream.truncate(8 << 30)
    options = DataOptions(data=str(file), samples=600, seq_len=10**6)
    assert decoded(calibration_rows(options, byte_tokenizer)) == texts[:600]


@pytest.mark.parametrize(
    "document",
    [
        {"data": RECORDS, "note": "a" * 100},
        {"version": 1.5, "about": "a [b]", "a.b": RECORDS},
        {"info": {"rows": [{"text": "no"}]}, "data": RECORDS},
        {"tags": ["a"], "data": RECORDS},
        {"score": float("nan"), "data": RECORDS},
        {"text": TEXTS, "id": ["a" * 100] * 5},
    ],
    ids=lambda document: " ".join(document),
)
def test_a_long_document_gives_the_rows_that_a_short_one_would(read, monkeypatch, document):
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", 60)
    assert read("a.json", json.dumps(document)) == TEXTS


STRINGS = st.text('a1 .,:[]{}"\\\n\0é\u2028\ufeff😀')
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, min_size=2, max_size=5), st.integers(1, 9), st.booleans())
def test_json_in_pieces_is_what_the_json_module_reads(values, size, as_lines):
    rows = [{"text": value} for value in values]
    text = "\n".join(map(json.dumps, rows)) if as_lines else json.dumps(rows, indent=1)
    assert json_rows.starts_as_json_lines(text) == as_lines
    reader = json_rows.line_rows if as_lines else json_rows.document_rows
    with patch.object(json_rows, "CHUNK_CHARACTERS", size):
        assert list(reader(io.StringIO(text), "a.json")) == rows


def test_only_the_start_of_a_parquet_row_group_is_read(tmp_path):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": made_up("row", 40_000, 400)}), file)
    assert pq.read_metadata(file).num_row_groups == 1
    options = DataOptions(data=str(file), samples=4, seq_len=5)
    calibration_rows(options, byte_tokenizer)  # This read leaves imports out of the count.
    process = psutil.Process()
    before = process.io_counters().read_chars
    assert calibration_rows(options, byte_tokenizer)[3] == list(b"row 3")
    assert process.io_counters().read_chars - before < file.stat().st_size / 4
