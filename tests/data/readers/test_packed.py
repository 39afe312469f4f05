"""Archives, parquet files, prepared TFDS sets and buckets."""

import concurrent.futures
import io
import json
import os
import shutil
import struct
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath
from etils.epath import backend, gpath

from dgjax.data import load_data, load_images, prepare
from dgjax.data.readers import tfds, unpack
from dgjax.errors import DataError
from tests.data.conftest import open_catalog

needs_array_record = pytest.mark.skipif(sys.platform == "win32", reason="ArrayRecord has no Windows build")


@pytest.fixture
def library():
    with tfds.offline_tfds() as offline:
        yield offline


def pack(disk, name, kind, folder="set"):
    return shutil.make_archive(str(disk.root / name), kind, disk.root, folder)


def tar_of(disk, *members):
    with tarfile.open(disk.root / "made.tar", "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = content
            archive.addfile(info, io.BytesIO(content) if isinstance(content, bytes) else None)
    return disk.root / "made.tar"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_equals_its_folder(disk, kind):
    disk.fill(classes=("café", "dog"))
    disk.write("set/__MACOSX/a/café/._0.png", b"junk")
    archive = pack(disk, "set", kind)
    data = load_data(archive, target="c")
    assert data.record == load_data(disk.root / "set", target="c").record
    assert data.target.path(0).startswith(f"{archive}/set/c/")


def test_one_archive_for_each_domain(disk):
    files = disk.fill("{d}/{c}/{i}.png")
    for domain in "abc":
        pack(disk, f"zips/{domain}", "zip", domain)
    assert disk.labelled(load_images(disk.root / "zips")) == disk.expected(files)


def test_a_changed_archive_replaces_its_unpacked_copy(disk):
    disk.fill()
    load_images(pack(disk, "set", "zip"))
    disk.write("set/a/cat/new.png")
    assert len(load_images(pack(disk, "set", "zip"))[0]) == 11
    assert len(list((disk.root.parent / "cache/unpacked").glob("*/*"))) == 1


@pytest.mark.parametrize(
    "name", ["../../../../escaped.png", "a\\..\\..\\..\\..\\..\\escaped.png", "{root}/escaped.png"]
)
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_members_cannot_leave_the_folder(disk, name, kind):
    name = name.format(root=disk.root)
    with zipfile.ZipFile(disk.root / "made.zip", "w") as archive:
        archive.writestr(name, b"x")
    tar_of(disk, (name, b"x"))
    with pytest.raises(DataError, match="points outside its folder"):
        load_images(disk.root / f"made.{kind}")
    assert not list(disk.root.parent.rglob("escaped.png"))


def test_links_reach_only_files_in_the_archive(disk, warned):
    outside = disk.write("outside/private.png")
    archive = tar_of(
        disk,
        ("dog", (tarfile.SYMTYPE, str(outside.parent))),
        ("dog/0.png", disk.picture(0)),
        ("cat/hard.png", (tarfile.LNKTYPE, "dog/0.png")),
        ("cat/soft.png", (tarfile.SYMTYPE, "../dog/0.png")),
        ("cat/private.png", (tarfile.SYMTYPE, str(outside))),
    )
    (images,) = load_images(archive)
    assert [images.read(i) for i in range(len(images))] == [disk.picture(0)] * 3
    assert os.listdir(outside.parent) == ["private.png"]
    assert "cat/private.png: left out" in warned[0]


def test_an_archive_packed_on_windows(disk):
    members = [("cat\\0.png", disk.picture(0)), ("dog\\0.png", disk.picture(1))]
    with zipfile.ZipFile(disk.root / "made.zip", "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    for file in (disk.root / "made.zip", tar_of(disk, *members)):
        assert load_images(file)[0].classes == ("cat", "dog")


def test_a_huge_member_is_refused_before_it_is_written(disk):
    info = tarfile.TarInfo("cat/huge.png")
    info.size = 2**31
    with pytest.raises(DataError, match="more than the limit"):
        load_images(disk.write("huge.tar", info.tobuf()))
    assert not list((disk.root.parent / "cache/unpacked").glob("*/*"))


def test_too_many_members_are_refused(disk, monkeypatch):
    disk.fill()
    monkeypatch.setattr(unpack, "MAX_FILES", 29)
    with pytest.raises(DataError, match="more than the limit"):
        load_images(pack(disk, "set", "zip"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_cut_archive_is_refused(disk, kind):
    disk.fill()
    archive = pack(disk, "set", kind)
    os.truncate(archive, os.path.getsize(archive) // 2048 * 1024)
    with pytest.raises(DataError, match="Cannot unpack"):
        load_images(archive)


def write_parquet(disk, path, files, **changes):
    """The hub's schema, with classes in an order that is not alphabetical."""
    columns = {
        "image": [{"bytes": disk.picture(key), "path": f"{key[2]}.png"} for key in files],
        "domain": [d for d, _, _ in files],
        "label": [["dog", "cat"].index(c) for _, c, _ in files],
    } | changes
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["dog", "cat"]}}}})}
    table = pa.table({name: column for name, column in columns.items() if column}, metadata=metadata)
    pq.write_table(table, disk.write(path, b""))
    return disk.root / path


def test_parquet_shards_equal_their_folder(disk):
    files = list(reversed(disk.fill()))
    write_parquet(disk, "hub/data/train-00000-of-00002.parquet", files[::2])
    write_parquet(disk, "hub/data/train-00001-of-00002.parquet", files[1::2])
    disk.write("hub/preview.png")
    assert (
        load_data(disk.root / "hub").sources.fingerprint == load_data(disk.root / "set").sources.fingerprint
    )


def test_parquet_subsets_are_domains_and_file_names_are_parts(disk):
    files = disk.fill()
    for domain in "abc":
        for part, chosen in dict(train=range(4), validation=[4]).items():
            keys = [key for key in files if key[0] == domain and key[2] in chosen]
            write_parquet(disk, f"hub/{domain}/{part}-00000-of-00001.parquet", keys, domain=None)
    data = load_data(disk.root / "hub", protocol="official")
    assert disk.labelled(data.sources.validation) == disk.expected(key for key in files if key[2] == 4)


@pytest.mark.parametrize("path", [None, "same.png", "../../..", "/"])
def test_no_name_in_a_parquet_file_loses_or_misplaces_an_image(disk, path):
    files = disk.fill(domains=["x/y", ".."])
    images = [{"bytes": disk.picture(key), "path": path} for key in files]
    loaded = load_images(write_parquet(disk, "one.parquet", files, image=images))
    assert disk.labelled(loaded) == disk.expected(files)
    assert len(list((disk.root.parent / "cache/unpacked").glob("*/v*/*/*/*"))) == len(files)


def test_faulty_parquet_files(disk):
    files = disk.fill()
    with pytest.raises(DataError, match=r"no label .*line 29"):
        load_images(write_parquet(disk, "gap.parquet", files, label=[0] * 29 + [-1]))
    with pytest.raises(DataError, match=r"which column is the label. Its columns are domain"):
        load_images(write_parquet(disk, "bare.parquet", files, label=None))
    with pytest.raises(DataError, match="as parquet"):
        load_images(disk.write("page.parquet", "<html>"))


def prepared(disk, destination, **options):
    files = disk.fill("set/{d}/{part}/{c}/{i}.png", **options)
    prepare.prepare(open_catalog(disk.root / "set"), str(destination))
    return files


@needs_array_record
@pytest.mark.parametrize("domains", [["Real World", "art", "猫"], ["only"]])
def test_a_prepared_set_equals_its_folder_under_every_protocol(disk, domains, capsys, monkeypatch):
    monkeypatch.setattr(prepare, "_SHARD_BYTES", 700)  # three shards for each domain
    prepared(disk, disk.root / "out", domains=domains)
    for protocol in ("domainbed", "official"):
        ours, theirs = (load_data(disk.root / name, protocol=protocol) for name in ("out", "set"))
        assert ours.sources.fingerprint == theirs.sources.fingerprint
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ours.sources.train[0].read, range(6))) == list(
            map(theirs.sources.train[0].read, range(6))
        )
    assert capsys.readouterr().out == ""
    with pytest.raises(DataError, match="already exists"):
        prepared(disk, disk.root / "out")


@needs_array_record
def test_tfds_and_grain_read_a_prepared_set_without_tensorflow(library, disk):
    import grain

    files = prepared(disk, disk.root / "out")
    builder = library.builder_from_directory(disk.root / "out")
    source = builder.as_data_source("b", decoders={"image": library.decode.SkipDecoding()})
    name_of = builder.info.features["label"].int2str
    read = [
        ("b", name_of(int(example["label"])), example["image"]) for example in grain.MapDataset.source(source)
    ]
    assert sorted(read) == disk.expected(key for key in files if key[0] == "b")


def write_tfrecords(library, disk, folder, config, files):
    """What TFDS leaves for one config of `domainnet`, written here without it. Checksums are left zero."""
    from tensorflow_datasets.proto import tf_example_pb2

    splits = []
    for split, chosen in dict(train=range(3), test=[3, 4]).items():
        keys, content = [key for key in files if key[0] == config and key[2] in chosen], b""
        for key in keys:
            example = tf_example_pb2.Example()
            example.features.feature["image"].bytes_list.value.append(disk.picture(key))
            example.features.feature["label"].int64_list.value.append(["dog", "cat"].index(key[1]))
            content += struct.pack("<Q4x", example.ByteSize()) + example.SerializeToString() + bytes(4)
        disk.write(f"{folder}/things-{split}.tfrecord-00000-of-00001", content)
        splits.append({"name": split, "shardLengths": [str(len(keys))]})
    features = {"image": library.features.Image(), "label": library.features.ClassLabel(names=["dog", "cat"])}
    library.features.FeaturesDict(features).save_config(disk.root / folder)
    info = {"name": "things", "configName": config, "version": folder.rpartition("/")[2], "splits": splits}
    disk.write(f"{folder}/dataset_info.json", json.dumps(info | {"fileFormat": "tfrecord"}))


def test_the_configs_of_a_tfds_set_are_domains(library, disk, monkeypatch):
    files = disk.fill()
    for config in "abc":
        write_tfrecords(library, disk, f"tfds/things/{config}/1.10.0", config, files)
    write_tfrecords(library, disk, "tfds/things/a/1.9.0", "a", list(files)[::3])
    assert disk.labelled(load_images(disk.root / "tfds/things")) == disk.expected(files)
    data = load_data("things/*", root=disk.root / "tfds", target="c", protocol="official")
    assert (data.name, len(data.sources.validation[0]), len(data.target)) == ("things", 2, 10)
    with pytest.raises(DataError, match="TFDS_DATA_DIR"):
        load_images("things/*")
    monkeypatch.setenv("TFDS_DATA_DIR", str(disk.root / "tfds"))
    assert disk.labelled(load_images("things/b")) == disk.expected(key for key in files if key[0] == "b")
    os.truncate(disk.root / "tfds/things/b/1.10.0/things-test.tfrecord-00000-of-00001", 0)
    with pytest.raises(DataError, match="0 of the 4 records"):
        load_images("things/*")


@needs_array_record
def test_damaged_or_newer_prepared_sets_are_refused(disk):
    prepared(disk, disk.root / "out")
    shard = min((disk.root / "out").glob("*.array_record*"))
    os.truncate(shard, 200)
    with pytest.raises(DataError, match=r"[Cc]opy"):
        load_images(disk.root / "out")
    info = disk.root / "out/dataset_info.json"
    info.write_text(info.read_text().replace('"1.0.0"', '"2.0.0"'))
    with pytest.raises(DataError, match="Upgrade dgjax"):
        load_images(disk.root / "out")


@pytest.fixture
def bucket(disk, monkeypatch):
    """Makes gs:// a local folder that only etils.epath can reach."""
    home = f"{disk.root}/cloud/"

    class Bucket:
        def __getattr__(self, name):
            def call(*arguments, **options):
                local = [a.replace("gs://", home) if isinstance(a, str) else a for a in arguments]
                result = getattr(backend.os_backend, name)(*local, **options)
                return (
                    [(str(top).replace(home, "gs://"), *rest) for top, *rest in result]
                    if name == "walk"
                    else result
                )

            return call

    fake = Bucket()
    monkeypatch.setattr(gpath._GPath, "_backend", property(lambda path: fake))
    monkeypatch.setattr(gpath, "_get_backend", lambda one, other: fake)
    return "gs://bucket"


@needs_array_record
def test_a_prepared_set_in_a_bucket(disk, bucket):
    files = prepared(disk, f"{bucket}/out")
    assert (disk.root / "cloud/bucket/out/dataset_info.json").exists()
    assert disk.labelled(load_images(f"{bucket}/out")) == disk.expected(files)
    epath.Path(pack(disk, "set", "zip")).copy(f"{bucket}/set.zip")
    assert disk.labelled(load_images(f"{bucket}/set.zip")) == disk.expected(files)
    with pytest.raises(DataError, match="does not exist"):
        load_images(f"{bucket}/missing")


@pytest.mark.parametrize("damage", ["delete", "swap", "add"])
def test_a_changed_unpacked_copy_is_made_again(disk, tmp_path, warned, damage):
    files = disk.fill()
    archive = shutil.make_archive(str(disk.root / "set"), "zip", disk.root / "set")
    load_images(archive)
    image = next((tmp_path / "cache/unpacked").rglob("0.png"))
    (image.parent / ".DS_Store").touch()
    load_images(archive)
    assert warned == []
    if damage == "delete":
        image.unlink()
    else:
        image.with_name("0.png" if damage == "swap" else "new.png").write_bytes(disk.picture("other"))
    assert disk.labelled(load_images(archive)) == disk.expected(files)
    assert "have changed" in warned[0]
