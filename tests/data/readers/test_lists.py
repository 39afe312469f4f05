import contextlib
import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dgjax.data import load_data, load_images
from dgjax.data.readers.rows import rows_of
from dgjax.data.readers.tables import parse, read_table
from dgjax.data.request import Request
from dgjax.errors import DataError

quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
WORDS = st.from_regex(r"[x-zé]([x-zé ,;|\"'#]{0,6}[x-z])?", fullmatch=True)
FLAT = "images/{d}_{c}_{i}.png"


@quick
@given(
    rows=st.lists(st.tuples(WORDS.map("{}.jpg".format), WORDS, WORDS), min_size=1, max_size=5),
    header=st.sampled_from(
        [("path", "label", "domain"), ("File Name", "CLASS", " Site "), ("image_path", "Category", "env")]
    ),
    order=st.permutations(range(4)),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "Study 4, exported today\n\n", "sep=;\n"]),
    end=LINE_ENDS,
    encoding=ENCODINGS,
)
def test_any_saved_table_reads_back(tmp_path, rows, header, order, separator, quoting, title, end, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    for row in [(*header, "notes"), *((*row, "") for row in rows)]:
        writer.writerows([[row[i] for i in order], [""] * 4])
    content = (title + text.getvalue()).replace("\n", end).encode(encoding)
    (tmp_path / "t.csv").write_bytes(content)
    read = rows_of(read_table(str(tmp_path / "t.csv"), Request()), Request())
    assert [(row["path"], row["label"], row["domain"]) for row in read.table.to_pylist()] == rows


@quick
@given(
    text=st.text('ab1 ,;"\n\r\0.', max_size=30),
    start=st.sampled_from(["", "path,label\n", "a.jpg 1\n", "a.jpg,"]),
)
def test_any_text_is_parsed_or_refused_with_a_message(text, start):
    with contextlib.suppress(DataError):
        assert all(parse(start + text, "t.csv", Request()).lines > 0)


@settings(quick, max_examples=15)
@given(
    orders=st.lists(st.permutations(["cat", "hot dog", "élan"]), min_size=2, max_size=2),
    bases=st.lists(st.integers(0, 1), min_size=2, max_size=2),
    prefix=st.sampled_from(["", "./", "/home/other/set/", "D:/My Data/", "../../set/"]),
    slash=st.sampled_from("/\\"),
    gap=st.sampled_from([" ", "\t", "   ", ","]),
    end=LINE_ENDS,
    encoding=ENCODINGS,
)
def test_any_saved_lists_give_the_folders_labels(new_disk, orders, bases, prefix, slash, gap, end, encoding):
    disk = new_disk()
    files = disk.fill("images/{d}/{c}/pic {i}.png", ["Real World", "art"], orders[0], each=2)
    for domain, order, base in zip(["Real World", "art"], orders, bases, strict=True):
        lines = [
            f"{prefix}{d}/{c}/pic {i}.png{gap}{order.index(c) + base}" for d, c, i in files if d == domain
        ]
        disk.write(
            f"splits/{domain}_train.txt", end.join([*lines, "", ""]).replace("/", slash).encode(encoding)
        )
    assert disk.labelled(load_images(disk.root / "splits")) == disk.expected(files)


@pytest.mark.parametrize("cell", ["2", "02", "2.0", '"2,00"', "2.000000000000000000e+00", "2\0", "\u00a02"])
def test_a_number_as_programs_write_it(disk, cell):
    table = read_table(str(disk.write("t.csv", f"```\npath,label\nx.png,{cell}\n```")), Request())
    assert rows_of(table, Request())["label"].to_pylist() == ["2"]


def test_bare_paths_take_their_folders_labels(disk):
    files = disk.fill()
    assert disk.labelled(load_images(disk.write("all.txt", "\n".join(files.values())))) == disk.expected(
        files
    )


def table(files, header="path,label,domain"):
    return "\n".join([header, *(f"{name},{c},{d}" for (d, c, _), name in files.items())]) + "\n"


@pytest.mark.parametrize("path", ["labels.csv", "."])
@pytest.mark.parametrize("pattern", [FLAT, "{d}/{c}{i}.png", "{d}{c}{i}.png"])
def test_a_table_labels_images_wherever_they_lie(disk, path, pattern):
    files = disk.fill(pattern)
    disk.write("labels.csv", table(files))
    disk.write("classes.csv", "id,class_name\n0,cat\n1,dog\n")
    assert disk.labelled(load_images(disk.root / path)) == disk.expected(files)


@pytest.mark.parametrize(
    "spell",
    [str.upper, lambda path: path[len("images/") : -len(".png")], lambda path: f"C:\\Users\\x\\{path}"],
    ids=["case", "ids", "foreign"],
)
def test_paths_as_people_write_them(disk, spell):
    files = disk.fill(FLAT)
    file = disk.write("labels.csv", table({key: spell(name) for key, name in files.items()}))
    assert disk.labelled(load_images(file)) == disk.expected(files)


@pytest.mark.parametrize("ending", [".png", ""])
def test_images_beside_the_tables_folder(disk, ending):
    files = disk.fill("photos/{d}{c}{i}.png")
    file = disk.write(
        "meta/t.csv", table({key: name[len("photos/") : -4] + ending for key, name in files.items()})
    )
    assert disk.labelled(load_images(file)) == disk.expected(files)
    disk.fill("thumbnails/{d}{c}{i}.png")
    with pytest.raises(DataError, match=r"may be photos/.* or thumbnails/"):
        load_images(file)


def test_absolute_paths_and_a_separate_root(disk):
    files = disk.fill("far/away/" + FLAT)
    file = disk.write("a/b/c/absolute.csv", table({key: disk.root / name for key, name in files.items()}))
    assert disk.labelled(load_images(file)) == disk.expected(files)
    file = disk.write("a/b/c/relative.csv", table(files))
    with pytest.raises(DataError, match=r"Set data\.root"):
        load_images(file)
    assert load_data(file, root=disk.root).record == load_data(root=disk.root, lists=file).record | {
        "dataset": "relative"
    }


def test_a_table_splits_as_its_folders_do_in_any_order(disk):
    files = disk.fill()
    file = disk.write("labels.csv", table(dict(reversed(files.items()))))
    assert load_data(file).sources.fingerprint == load_data(disk.root / "set").sources.fingerprint


def test_a_file_of_predictions_does_not_replace_the_folders(disk, warned):
    files = disk.fill("{c}/{i}.png", domains=["disk"])
    disk.write(
        "predictions.csv",
        "path,label,probability\n" + "".join(f"{name},dog,0.9\n" for name in files.values()),
    )
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)
    assert "predictions.csv: not used" in warned[0]


def test_typing_in_a_table_does_not_make_new_classes_or_domains(disk):
    files = disk.fill(FLAT, domains=["lab", "field"])
    file = disk.write("labels.csv", table(files).replace("cat,lab", "Cat ,Lab", 1))
    assert disk.labelled(load_images(file)) == disk.expected(files)


@pytest.mark.parametrize("where", ["set", "set_lists", "splits"])
def test_official_lists(disk, where, warned):
    files = disk.fill()
    for domain in "abc":
        for part, chosen in dict(train=[0, 2, 4], crossval=[1, 3], test=range(5)).items():
            lines = [
                f"{d}/{c}/{i}.png {1 + (c == 'dog')}\n" for d, c, i in files if d == domain and i in chosen
            ]
            disk.write(f"{where}/{domain}_{part}_kfold.txt", "".join(lines))
    data = load_data(disk.root / "set", target="c", protocol="official")
    assert disk.labelled(data.sources.validation) == disk.expected(
        k for k in files if k[0] != "c" and k[2] % 2
    )
    assert ([len(part) for part in data.sources.train], len(data.target), warned) == ([6, 6], 10, [])
    assert data.record["fingerprint"] == load_data(disk.root / "set").record["fingerprint"]


def test_a_split_column(disk):
    files = disk.fill(FLAT)
    lines = [f"{name};{c};{d};{'Val' if i == 0 else 'TRAIN'}" for (d, c, i), name in files.items()]
    data = load_data(disk.write("t.csv", "\n".join(["file;class;domain;split", *lines])), protocol="official")
    assert disk.labelled(data.sources.validation) == disk.expected(key for key in files if key[2] == 0)


def numbered(disk, files, bases):
    for domain, base in bases.items():
        disk.write(
            f"{domain}.txt",
            "".join(f"{n} {base + (c == 'dog')}\n" for (d, c, _), n in files.items() if d == domain),
        )


@pytest.mark.parametrize("base", [0, 1])
def test_numbers_are_named_by_a_class_file(disk, base):
    files = disk.fill(FLAT, domains="ab")
    numbered(disk, files, dict(a=base, b=base))
    assert load_images(disk.root)[1].classes == (str(base), str(base + 1))
    disk.write("classes.txt", "cat\r\ndog\r\n")
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)


def test_a_base_that_nothing_shows_is_not_guessed(disk):
    files = disk.fill(FLAT, domains="ab")
    numbered(disk, files, dict(a=0, b=1))
    with pytest.raises(DataError, match=r"a\.txt counts labels from 0 and .*b\.txt from 1"):
        load_images(disk.root)
    numbered(disk, files, dict(a=1, b=1))
    disk.write("classes.txt", "x\ny\nz\n")
    with pytest.raises(DataError, match="either 0 or 1"):
        load_images(disk.root)


def test_a_file_listed_with_two_labels_is_named_and_kept(disk, warned):
    files = disk.fill()
    lines = [f"{name} {int(c == 'dog')}\n" for (_, c, _), name in files.items()]
    data = load_data(disk.write("all.txt", "".join([*lines, "set/b/cat/2.png 1\n"])))
    assert (data.record["counts"], data.sources.classes) == (dict(a=10, b=11, c=10), ("cat", "dog"))
    assert all("set/b/cat/2.png" in message for message in warned)
    assert "line 31" in warned[0] and "two labels" in warned[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("images/gone.png,cat,a", r"gone\.png: the file does not exist"),
        ("images/extra.png,,a", r"extra\.png: no label.*line 32"),
        ("images/extra.png,cat,#N/A", r"extra\.png: no domain.*line 32"),
    ],
)
def test_incomplete_rows_stop_a_run_until_they_are_skipped(disk, line, message):
    disk.write("images/extra.png")
    file = disk.write("labels.csv", table(disk.fill(FLAT)) + line)
    with pytest.raises(DataError, match=message):
        load_data(file)
    record = load_data(file, skip_unreadable=True).record
    assert (record["skipped"], record["counts"]) == (1, dict(a=10, b=10, c=10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.png,cat,a\n", "line 1: cannot tell which of 'cat,a' is the label"),
        ("x.png 1 0\n", "line 1: cannot tell which"),
        ("path,label,Label\nx.png,a,b\n", "two columns called"),
        ("path,label\nx.png,cat, black\n", "line 2: the cells do not match the header"),
        ('path,label\nx.png,"cat\ny.png,dog\n', "quotation"),
        ("x.png 0\nand so on\n", "line 2: 'and so on'"),
        ("path,label\n", "names no images"),
        ("path,domain\nx.png,lab\n", "which column is the label. Its columns are path, domain"),
        ("path,label,domain\nx.png,,lab\n", "no label"),
    ],
)
def test_ambiguous_tables_are_refused(disk, text, message):
    disk.write("x.png")
    with pytest.raises(DataError, match=message):
        load_images(disk.write("labels.csv", text))


def test_paths_that_fit_two_folders_are_refused(disk):
    disk.write("large/x.png"), disk.write("small/x.png")
    with pytest.raises(DataError, match=r"x.png may be large/x.png or small/x.png"):
        load_images(disk.write("labels.csv", "path,label\nx.png,cat\n"))
