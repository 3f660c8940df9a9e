import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, read_runs
from isoflop.core.raw import formats
from isoflop.core.raw import table as limits

CLEAN = (
    "run,params,tokens,loss\na,802816,250000000,3.125\n"
    "b,12500000,1200000000,2.5\nc,110678115,45000000000,2.25\n"
)
HEADER, *ROWS = CLEAN.splitlines()
RECORDS = [
    {"run": "a", "params": 802816, "tokens": 250000000, "loss": 3.125},
    {"run": "b", "params": 12500000, "tokens": 1200000000, "loss": 2.5},
    {"run": "c", "params": 110678115, "tokens": 45000000000, "loss": 2.25},
]
FRAME = pd.DataFrame(RECORDS)
GERMAN = (
    "run;params;tokens;loss\na;802.816;250.000.000;3,125\n"
    "b;12.500.000;1,2E+09;2,5\nc;110.678.115;45 Mrd;2,25\n"
)


def assert_clean(table):
    assert table.frame[list(FRAME)].to_dict("records") == RECORDS
    assert table.frame["row"].tolist() == [1, 2, 3]
    assert table.excluded == ()


SAVED = {
    "plain": CLEAN,
    "mark and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": GERMAN,
    "quoted decimal commas": "\n".join(
        [HEADER, *(r.rsplit(",", 1)[0] + f',"{r.rsplit(",", 1)[1].replace(".", ",")}"' for r in ROWS)]
    ),
    "comma in a name": CLEAN.replace(",", ";").replace(".", ",").replace("loss", "Loss, nats"),
    "capitals": CLEAN.replace(HEADER, HEADER.upper()),
    "title": "Sweep of March\n\n" + CLEAN,
    "title that names columns": "Loss, params, tokens\nExported: 2024-03-01\n" + CLEAN,
    "title over semicolons": "Sweep, March 2024;;;\n;;;\n" + GERMAN,
    "separator line": "sep=;\n" + GERMAN,
    "group row": "id,size,,result\n" + CLEAN,
    "empty rows": CLEAN.replace("\nb", "\n\n,,,\n  \nb") + ",,,\n",
    "comments": "# made by sweep.py\n" + CLEAN.replace("\nb", "\n# rerun, later\nb"),
    "spaces and quotes": "\n".join(
        ", ".join(f'"{cell}"' for cell in row.split(",")) for row in [HEADER, *ROWS]
    ),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "rows longer than the header": HEADER + "\n" + ",\n".join(ROWS) + ",\n",
    "rows cut short": CLEAN.replace("loss", "loss,notes"),
    "aligned with spaces": "# " + CLEAN.replace(",", "   "),
    "markdown": "```\n"
    + "".join(f"| {r.replace(',', ' | ')} |\n" for r in [HEADER, "---,--:,--:,:-:", *ROWS])
    + "```",
    "aligned, with spaces in its names": "Run Name  Num Params  Tokens Seen  Eval Loss\n"
    + "\n".join(ROWS).replace(",", "    "),
    "markdown in a page": "# A study\n\nWe tried 3 sizes, 2 seeds and 1 rate.\n\n"
    "| Flag | Value |\n|-|--|\n| lr | 1 |\n\n"
    + "".join(f"| {r.replace(',', ' | ')} |\n" for r in [HEADER, "---,--:,--:,:-:", *ROWS])
    + "\nBigger was better, as we had hoped.\n",
    "wrapped header": CLEAN.replace("params", '"Model\nsize"'),
    "units row": f"{HEADER}\n,K,(millions),nats\n"
    "a,802.816,250,3.125\nb,12500,1200,2.5\nc,110678.115,45000,2.25",
    "dashes for units": CLEAN.replace("\na", "\n,-,-,\na"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.replace("tokens", "Tokens (×1e3)").replace("0000000,", "0000,").encode("cp1252"),
    "padded with nul": CLEAN.replace("\nb", "\nb\0\0"),
    "bold": CLEAN.replace("2.5", "**2.5**").replace("802816", "`802816`").replace("2.25", "\\textbf{2.25}"),
    "pairs": "\n".join(" ".join(f"{key}={value}" for key, value in row.items()) for row in RECORDS),
    "not utf-8 in a note": CLEAN.replace("loss", "loss,notes").replace("2.5", "2.5,café").encode("cp1252"),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_table_reads_alike_however_it_was_saved(read, kind):
    assert_clean(read(SAVED[kind]))


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_json_as_pandas_writes_it(read, orient):
    assert_clean(read(FRAME.to_json(orient=orient), "runs.json"))


@pytest.mark.parametrize(
    "value",
    [
        FRAME.to_dict("list"),
        {"study": "x", "budgets": [1, 2], "runs": RECORDS},
        {"results": {"runs": RECORDS}},
        {r["run"]: {k: v for k, v in r.items() if k != "run"} for r in RECORDS},
        [list(FRAME), *(list(r.values()) for r in RECORDS)],
        [
            {
                "name": r["run"],
                "config": {"n_params": r["params"]},
                "summary": {"tokens": r["tokens"], "loss": r["loss"]},
            }
            for r in RECORDS
        ],
        [RECORDS[0], RECORDS[1] | {"params": "12.5M", "tags": ["x"]}, RECORDS[2]],
    ],
)
def test_json_in_other_shapes(read, value):
    assert_clean(read(json.dumps(value, indent=1), "runs.json"))


@pytest.mark.parametrize("one_file", [True, False])
def test_json_runs_that_list_their_evaluations(tmp_path, one_file):
    def evaluations(loss):
        return [{"split": "web", "loss": loss, "tokens": 2e6}, {"split": "code", "loss": 9, "tokens": 1e6}]

    runs = [
        {"name": r["run"], "setup": {x: r[x] for x in ("params", "tokens")}, "evals": evaluations(r["loss"])}
        for r in RECORDS
    ]
    for place, content in enumerate([runs] if one_file else runs):
        (tmp_path / f"{place}.json").write_text(json.dumps(content))
    assert read_runs(tmp_path, where="split=web").frame[list(FRAME)].to_dict("records") == RECORDS


def test_pairs_in_names_do_not_make_a_table_a_log(read):
    table = read(CLEAN.replace("\na", "\nd=1 l=2").replace("\nb", "\nd=2 l=2").replace("\nc", "\nd=3 l=2"))
    assert table.frame.loss.tolist() == [3.125, 2.5, 2.25]


@pytest.mark.parametrize("name", ["runs.jsonl", "runs.json", "runs.log"])
def test_json_lines(read, name):
    assert_clean(read("\n\n".join(map(json.dumps, RECORDS)), name))


def test_json_pasted_with_its_fence_and_a_comment(read):
    assert_clean(read(f"```json\n// March\n{json.dumps(RECORDS, indent=1)}\n```", "runs.json"))


def test_json_runs_that_hold_their_curves_as_lists(read):
    runs = [{"params": size, "tokens": [1e8, 3e8], "loss": [3.5, 3.25], "tags": ["x"]} for size in (1e7, 2e7)]
    frame = read(json.dumps(runs), "runs.json").frame
    assert frame.run.tolist() == ["record 1", "record 1", "record 2", "record 2"]
    assert frame.tokens.tolist() == [1e8, 3e8] * 2


def test_long_json_lines_read_as_short_ones_do(read, monkeypatch):
    losses = [3.0, float("nan"), None, float("inf"), 2.0]
    text = "\n".join(
        json.dumps(
            {
                "run": f"2024-03-0{i + 1}",
                "config": {"params": 10**10},
                "flops": (i + 1) * 10**21,
                "loss": loss,
            }
        )
        for i, loss in enumerate(losses)
    )
    short = read(text, "runs.jsonl")
    monkeypatch.setattr(formats, "ARROW_JSON_FROM", 0)
    long = read(text, "runs.jsonl")
    pd.testing.assert_frame_equal(long.frame, short.frame)
    assert long.excluded == short.excluded
    assert long.frame[["run", "flops"]].to_numpy().tolist() == [["2024-03-01", 1e21], ["2024-03-05", 5e21]]


def test_gzip_records_the_hash_of_the_file_as_stored(read):
    packed = gzip.compress(CLEAN.encode())
    table = read(packed, "RUNS.CSV.GZ")
    assert_clean(table)
    assert table.source["sha256"] == hashlib.sha256(packed).hexdigest()


def test_parquet(tmp_path):
    FRAME.astype({"run": "category", "loss": "float32"}).set_index("run").to_parquet(
        tmp_path / "runs.parquet"
    )
    assert_clean(read_runs(tmp_path / "runs.parquet"))


def test_a_workbook_gives_the_sheet_with_runs(tmp_path):
    with pd.ExcelWriter(tmp_path / "runs.xlsx") as book:
        pd.DataFrame({"About": ["A sweep"]}).to_excel(book, sheet_name="Notes")
        pd.DataFrame({"Sweep of March": []}).to_excel(book, sheet_name="Runs", index=False)
        typed = FRAME.assign(params=[802816, "12.5M", 110678115])
        typed.to_excel(book, sheet_name="Runs", index=False, startrow=3, startcol=1)
    assert_clean(read_runs(tmp_path / "runs.xlsx"))


@pytest.mark.parametrize("name", ["runs.xls", "runs.ods"])
def test_older_and_open_workbooks(name):
    """Each has a sheet of notes, then the runs under a title, with one size typed as 12.5M."""
    assert_clean(read_runs(Path(__file__).with_name(name)))


def test_a_workbook_with_two_tables_asks_which(tmp_path):
    with pd.ExcelWriter(tmp_path / "runs.xlsx") as book:
        FRAME.to_excel(book, sheet_name="c4", index=False)
        FRAME.assign(loss=FRAME.loss + 1).to_excel(book, sheet_name="pile", index=False)
    with pytest.raises(InputError, match="where='sheet=c4'"):
        read_runs(tmp_path / "runs.xlsx")
    assert read_runs(tmp_path / "runs.xlsx", where={"sheet": "pile"}).frame.loss.tolist() == [
        4.125,
        3.5,
        3.25,
    ]


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index("run"),
        FRAME.convert_dtypes(),
        FRAME.astype(object),
        FRAME.astype(str),
        FRAME.set_axis([7, 7, 2]),
    ],
)
def test_a_dataframe_is_read_and_left_as_it_was(frame):
    before = frame.copy()
    assert_clean(read_runs(frame))
    pd.testing.assert_frame_equal(frame, before)


def test_every_digit_of_a_float_is_kept(read):
    loss = np.random.default_rng(0).uniform(2, 4, 500)
    text = "params,tokens,loss\n" + "".join(
        f"{10**7 + i},1e9,{value!r}\n" for i, value in enumerate(loss.tolist())
    )
    assert np.array_equal(read(text).frame.loss, loss)


def test_names_that_look_like_numbers_or_blanks_stay_names(read):
    table = read(CLEAN.replace("\na", "\n007").replace("\nb", "\nNA").replace("\nc", "\n7"))
    assert table.frame.run.tolist() == ["007", "NA", "7"]


def test_joined_files_may_repeat_their_header_but_not_reorder_it(read):
    table = read(f"{CLEAN}{HEADER}\nd,1e9,1e10,2")
    assert len(table.frame) == 4
    assert [(e.row, e.reason) for e in table.excluded] == [(4, "the header again")]
    with pytest.raises(InputError, match="Row 4 is a second header"):
        read(f"{CLEAN}run,tokens,params,loss\nd,1e10,1e9,2")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "\n".join(ROWS), "No column looks like the loss.*`loss`"),
        ("a.csv", CLEAN.replace("110678115", "110,678,115"), "row 3 has 6 cells.*quotes"),
        ("a.csv", CLEAN.replace("\nb", '\n"b'), "row 2 opens a quote"),
        ("a.csv", bytes(range(256)), "not text"),
        ("a.txt", CLEAN.replace(",", " ").replace(" 12500000", ""), "row 2 has 3 cells"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:40], "ended before"),
        ("a.csv.gz", CLEAN, "Not a gzipped file"),
        ("a.json", json.dumps(RECORDS)[:-9], "not valid JSON.*line 1"),
        ("a.json", '[{"run": "\\ud83d"}]', "surrogates"),
        ("a.json", "[1, 2]", "no table"),
        ("a.json", "", "no table"),
        ("a.json", "[" * 100_000, "Cannot read"),
        ("a.parquet", CLEAN, "Parquet"),
        ("a.xlsx", CLEAN, "xlsx"),
        ("a.xls", CLEAN, "not a workbook"),
        ("a.ods", CLEAN, "not a workbook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_gets_its_cause(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


def test_a_missing_file_and_a_wrong_source(tmp_path):
    with pytest.raises(InputError, match="no file or folder"):
        read_runs(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="not from a dict"):
        read_runs(RECORDS)


def test_input_past_the_limits_is_refused(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(InputError, match="256 MiB"):
        read_runs(tmp_path / "huge.csv")
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="1 MiB, unpacked"):
        read(gzip.compress(bytes(2**21)), "bomb.csv.gz")
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    FRAME.to_parquet(tmp_path / "a.parquet")
    for attempt in (lambda: read(CLEAN), lambda: read_runs(FRAME), lambda: read_runs(tmp_path / "a.parquet")):
        with pytest.raises(InputError, match="limit of 2 rows"):
            attempt()
