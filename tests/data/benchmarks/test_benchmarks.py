"""Each benchmark in the layouts that it circulates in, and its download from a loopback server."""

import hashlib
import http.server
import json
import shutil
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dgjax.data import benchmarks, load_data, load_images
from dgjax.data.benchmarks import download
from dgjax.data.pixels.decode import decode
from dgjax.errors import DataError
from tests.hub import serving

PACS = ["art_painting", "cartoon", "photo", "sketch"]
HOME = ["Art", "Clipart", "Product", "Real World"]


def test_published_totals():
    totals = [sum(benchmark.counts.values()) for benchmark in benchmarks.BENCHMARKS]
    assert totals == [9991, 10729, 15588, 24788, 586575]


@pytest.mark.parametrize("folder", ["", "kfold/", "PACS/", "pacs/images/", "pacs/PACS/kfold/"])
def test_pacs_layouts(disk, folder, warned):
    disk.fill("plain/{d}/{c}/{i}.png", PACS, ("dog", "horse"))
    disk.fill("root/" + folder + "{d}/{c}/{i}.png", PACS, ("dog", "horse"))
    if folder.lower().startswith("pacs"):
        disk.fill("root/VLCS/{d}/{c}/{i}.png")
    disk.write(f"root/{folder}extra/dog/0.png")
    data = load_data("PACS", root=disk.root / "root", target="art")
    assert data.record == load_data("pacs", root=disk.root / "plain", target="S").record
    assert (data.name, data.target.name, data.record["differs_from_published"]) == (
        "pacs",
        "art_painting",
        True,
    )
    assert any(
        "photo has 10 images, not 1,670" in message and "2 classes, not 7" in message for message in warned
    )


def test_the_published_counts_raise_no_warning(disk, monkeypatch, warned):
    disk.fill()
    monkeypatch.setattr(benchmarks, "BENCHMARKS", [benchmarks.Benchmark("tiny", dict(a=10, b=10, c=10), 2)])
    assert load_data("tiny", root=disk.root).record["differs_from_published"] is False
    assert warned == []


def test_vlcs_with_numbered_classes_and_full_folders(disk):
    expected = []
    for folder, domain in dict(
        CALTECH="Caltech101", LABELME="LabelMe", PASCAL="VOC2007", SUN="SUN09"
    ).items():
        for number, label in enumerate(["bird", "car", "chair", "dog", "person"]):
            for i, parts in enumerate([("train", "full"), ("crossval", "full"), ("test",)]):
                expected.append((domain, label, i))
                for part in parts:
                    disk.write(f"VLCS/{folder}/{part}/{number}/{i}.jpg", disk.picture(expected[-1]))
    assert disk.labelled(load_images(disk.root)) == disk.expected(expected)
    data = load_data("vlcs", root=disk.root, target="pascal", protocol="official")
    assert (data.domains, len(data.target)) == (("Caltech101", "LabelMe", "SUN09", "VOC2007"), 15)
    assert [len(data.sources.train[0]), len(data.sources.validation[0])] == [5, 5]


def test_vlcs_keeps_its_truncated_files_as_domainbed_does(disk, warned):
    disk.fill(domains=["Caltech101", "SUN09"], classes=("bird", "car"))
    disk.write("set/SUN09/bird/0 cut.jpg", disk.picture(0, "JPEG", 64)[:1500])
    data = load_data("vlcs", root=disk.root, target="sun", protocol="deepdg")
    assert decode(data.target.read(0)).size == (64, 64)
    assert "cut.jpg: the JPEG file is truncated; kept" in warned[0]


@pytest.mark.parametrize(
    "pattern", ["OfficeHomeDataset_10072016/{d}/{c}/{i}.jpg", "office_home_dg/{d}/{part}/{c}/{i}.jpg"]
)
@pytest.mark.parametrize("last", ["Real World", "Real_World", "real_world"])
def test_office_home_layouts(disk, pattern, last):
    disk.fill(pattern, [*HOME[:3], last], ("Alarm_Clock", "Bed"))
    top = pattern.partition("/")[0]
    disk.write(f"{top}/imagelist.txt", "D:/Data/Art/Alarm_Clock/0.jpg\n")
    disk.write(f"{top}/image_list/Art.txt", "Art/Bed/0.jpg 0\n")
    record = load_data("office-home", root=disk.root, target="Real_World").record
    assert record["counts"] == dict.fromkeys(HOME, 10)


def write_terra(disk):
    """One annotation file for each image. The last two images are of no interest."""
    species = ["car", "bird", "cat"]
    images = [(100, [1, 1]), (38, [1, 2]), (43, [2]), (7, [1]), (46, [0])]
    for part, (location, seen) in zip(
        ["train", "cis_val", "cis_test", "trans_val", "trans_test"], images, strict=True
    ):
        content = {
            "images": [{"id": part, "file_name": f"{part}.jpg", "location": location}],
            "categories": [{"id": 30 + i, "name": name} for i, name in enumerate(species)],
            "annotations": [{"image_id": part, "category_id": 30 + i} for i in seen],
        }
        disk.write(f"cct/eccv_18_annotation_files/{part}_annotations.json", json.dumps(content))
        disk.write(f"cct/eccv_18_all_images_sm/{part}.jpg", disk.picture(part))
    labels = [
        (100, "bird", "train"),
        (38, "bird", "cis_val"),
        (38, "cat", "cis_val"),
        (43, "cat", "cis_test"),
    ]
    return [(f"location_{location}", label, disk.picture(part)) for location, label, part in labels]


def test_terra_from_its_annotations(disk):
    expected = write_terra(disk)
    assert disk.labelled(load_images(disk.root)) == expected
    (disk.root / "cct/eccv_18_annotation_files/train_annotations.json").unlink()
    with pytest.raises(DataError, match=r"lacks train_annotations\.json"):
        load_data("terra_incognita", root=disk.root)


def write_domainnet(disk):
    """A plain unzip, which has one image in each class that the lists leave out."""
    files = disk.fill(
        "net/{d}/{c}/{i}.png", benchmarks.DOMAINNET.counts, ("The_Eiffel_Tower", "train"), each=4
    )
    for domain in benchmarks.DOMAINNET.counts:
        for part, chosen in dict(train=[0, 1], test=[2]).items():
            lines = [
                f"{d}/{c}/{i}.png {int(c != 'train')}\n" for d, c, i in files if d == domain and i in chosen
            ]
            disk.write(f"net/{domain}_{part}.txt", "".join(lines))
    return disk.expected(key for key in files if key[2] < 3)


def test_domainnet_is_what_its_lists_name(disk):
    expected = write_domainnet(disk)
    sources = load_data("domainnet", root=disk.root / "net").sources
    assert disk.labelled(sources.train + sources.validation) == expected


def parquet_bytes(disk, keys, classes):
    columns = {
        "image": [{"bytes": disk.picture(key), "path": f"{key[2]}.png"} for key in keys],
        "domain": [d for d, _, _ in keys],
        "label": [classes.index(c) for _, c, _ in keys],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})}
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata=metadata), buffer)
    return buffer.getvalue().to_pybytes()


def test_domainnet_with_numbered_domains(disk):
    keys = [(d, c, i) for d in range(6) for c in ("ant", "bee") for i in range(3)]
    data = load_data(
        "domainnet",
        root=disk.write("a.parquet", parquet_bytes(disk, keys, ["ant", "bee"])),
        target="real",
        protocol="deepdg",
    )
    assert data.target.read(0) == disk.picture((4, "ant", 0))


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` by the last part of the path. `server.cuts` shortens the next replies."""

    def do_GET(self):
        content = self.server.files.get(self.path.rpartition("/")[2])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.ranges else 0
        self.server.starts.append(start)
        if content is None or start >= len(content):
            return self.send_error(404 if content is None else 416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:][: self.server.cuts.pop(0) if self.server.cuts else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(disk, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cuts, server.starts, server.ranges = {}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(download, "_TERRA", server.url)
        monkeypatch.setattr(download, "_DOMAINNET", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloads(disk):
    return [path.name for path in (disk.root.parent / "cache/downloads").glob("[!.]*") if path.is_dir()]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def pacs(disk, hub, monkeypatch):
    files = disk.fill(domains=PACS, classes=("dog", "horse"))
    content = parquet_bytes(disk, list(files), ["dog", "horse"])
    hub.files["flwrlabs/pacs/data/train-00000-of-00001.parquet"] = content
    monkeypatch.setattr(download, "_PACS_SHA256", hashlib.sha256(content).hexdigest())
    return load_data("pacs", root=disk.root).record


def test_a_download_from_the_hub_sends_the_token_outlasts_a_429_and_happens_once(hub, pacs, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(DataError, match=r"gated.*HF_TOKEN.*data\.root"):
        load_data("pacs")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    hub.failures = {"GET": [429], "HEAD": [429]}
    assert load_data("pacs").record == pacs
    hub.tokens.clear()
    assert load_data("pacs").record == pacs
    assert hub.tokens == []


@pytest.mark.parametrize(("content", "message"), [(b"PAR1", "checksum"), (b"<html>Quota", "web page")])
def test_a_wrong_download_is_not_kept(disk, hub, pacs, content, message):
    right = hub.files
    hub.files = dict.fromkeys(right, content)
    with pytest.raises(DataError, match=message):
        load_data("pacs")
    assert downloads(disk) == []
    hub.files = right
    assert load_data("pacs").record == pacs


def test_official_lists_apply_to_the_download(disk, pacs):
    for part, chosen in dict(train=range(4), crossval=[4]).items():
        for d in PACS:
            lines = [f"{d}/{c}/{i}.png {n}\n" for n, c in enumerate(["dog", "horse"], 1) for i in chosen]
            disk.write(f"lists/{d}_{part}_kfold.txt", "".join(lines))
    sources = load_data("pacs", lists=disk.root / "lists", protocol="official").sources
    assert sources.validation[0].read(1) == disk.picture(("art_painting", "horse", 4))


def test_office_home_download(disk, hub):
    files = disk.fill(domains=HOME)
    hub.files["flwrlabs/office-home/README.md"] = b"Office-Home"
    hub.files["flwrlabs/office-home/data/train-0.parquet"] = parquet_bytes(disk, list(files), ["cat", "dog"])
    assert disk.labelled(load_images("office_home")) == disk.expected(files)


@pytest.mark.parametrize("ranges", [True, False])
def test_terra_download_resumes_and_appears_whole(disk, server, ranges):
    expected = write_terra(disk)
    for name, folder in dict(annotations="annotation_files", all_images_sm="all_images_sm").items():
        shutil.make_archive(str(disk.root / name), "gztar", disk.root / "cct", f"eccv_18_{folder}")
        server.files[f"eccv_18_{name}.tar.gz"] = (disk.root / f"{name}.tar.gz").read_bytes()
    server.ranges = ranges
    server.cuts = [100, 50, 0] if ranges else [100, 50]
    with pytest.raises(DataError, match=r"closed early.*again to resume.*data\.root"):
        load_images("terra_incognita")
    assert downloads(disk) == []
    assert disk.labelled(load_images("terra_incognita")) == expected
    assert server.starts == ([0, 100, 150, 150, 0] if ranges else [0, 0, 0, 0])


def test_domainnet_download(disk, server, monkeypatch):
    expected = write_domainnet(disk)
    for domain in benchmarks.DOMAINNET.counts:
        shutil.make_archive(str(disk.root / "net" / domain), "zip", disk.root / "net", domain)
    for path in list(download._DOMAINNET_FILES):
        content = server.files[path.rpartition("/")[2]] = (
            disk.root / "net" / path.rpartition("/")[2]
        ).read_bytes()
        monkeypatch.setitem(download._DOMAINNET_FILES, path, hashlib.sha256(content).hexdigest())
    assert disk.labelled(load_images("domainnet")) == expected


def test_what_cannot_be_downloaded_says_what_to_fetch(disk, hub, monkeypatch):
    with pytest.raises(DataError, match=r"VLCS\.tar\.gz.*data\.root"):
        load_data("vlcs")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DataError, match=r"HF_HUB_OFFLINE.*flwrlabs/pacs"):
        load_data("pacs")
    assert hub.tokens == []
