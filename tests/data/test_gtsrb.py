"""GTSRB's two layouts, and splits that keep a track together."""

import shutil

import numpy as np
import pytest
from PIL import Image

from jaxwir import JaxwirError
from jaxwir.data import sources
from jaxwir.data.dataset import GTSRB_TRACK

SIGNS, TRACKS, FRAMES = (2, 14, 40), 5, 3
TEST = [14, 2, 40, 14]
COLUMNS = "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId"


def save(path, *colour):
    """Red is the class, green the track and blue the frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (9, 10), colour).save(path)


def frames():
    return [(sign, track, frame) for sign in SIGNS for track in range(TRACKS) for frame in range(FRAMES)]


def kaggle(root):
    train = {f"Train/{s}/{s:05}_{t:05}_{f:05}.png": (s, t, f) for s, t, f in frames()}
    test = {f"Test/{index:05}.png": (sign, 99, index) for index, sign in enumerate(TEST)}
    for split, files in (("Train", train), ("Test", test)):
        for name, colour in files.items():
            save(root / name, *colour)
        rows = (f"9,10,1,1,8,8,{colour[0]},{name}\n" for name, colour in files.items())
        (root / f"{split}.csv").write_text(f"{COLUMNS},Path\n{''.join(rows)}")
    save(root / "Meta" / "0.png", 0, 0, 0)
    return root


def official(root, training="Final_Training/Images", labels="Final_Test"):
    header = f"Filename,{COLUMNS}\n".replace(",", ";")
    for sign, track, frame in frames():
        save(root / training / f"{sign:05}" / f"{track:05}_{frame:05}.ppm", sign, track, frame)
        (root / training / f"{sign:05}" / f"GT-{sign:05}.csv").write_text(header)
    for index, sign in enumerate(TEST):
        save(root / "Final_Test" / "Images" / f"{index:05}.ppm", sign, 99, index)
    (root / "Final_Test" / "Images" / "GT-final_test.test.csv").write_text(header.replace(";ClassId", ""))
    rows = (f"{index:05}.ppm;9;10;1;1;8;8;{sign}\n" for index, sign in enumerate(TEST))
    (root / labels / "GT-final_test.csv").write_text(header + "".join(rows))


def contents(root, **options):
    data = sources.load(str(root), 8, 0.2, **options)
    splits = data.train, data.validation, data.test
    found = [[(data.classes[y], *x[4, 4].tolist()) for x, y in zip(s.images, s.labels, strict=True)] for s in splits]
    return found, data.skipped


def assert_whole_tracks(*splits):
    tracks = [{(sign, track) for _, sign, track, _ in split} for split in splits]
    assert [len(split) for split in splits] == [FRAMES * len(own) for own in tracks]
    assert len(set().union(*tracks)) == sum(map(len, tracks)) == len(SIGNS) * TRACKS


def test_every_layout_gives_the_same_labels_and_whole_tracks(tmp_path):
    (train, validation, test), skipped = expected = contents(kaggle(tmp_path / "kaggle"))
    assert {(name, sign) for name, sign, *_ in train + test} == {("limit 50", 2), ("stop", 14), ("roundabout", 40)}
    assert ([sign for _, sign, *_ in test], len(validation), skipped) == (TEST, len(SIGNS) * FRAMES, [])
    assert_whole_tracks(train, validation)

    (tmp_path / "kaggle" / "Test" / "14").mkdir()
    (tmp_path / "kaggle" / "Test" / "00003.png").rename(tmp_path / "kaggle" / "Test" / "14" / "00003.png")
    official(tmp_path / "official" / "GTSRB")
    official(tmp_path / "torchvision" / "GTSRB", "Training", "..")
    for root in ("kaggle", "official", "official/GTSRB", "torchvision"):
        assert contents(tmp_path / root) == expected


def test_tracks_stay_whole_without_a_test_set_and_in_plain_class_folders(tmp_path):
    root = kaggle(tmp_path)
    assert_whole_tracks(*contents(root / "Train", track=GTSRB_TRACK)[0])
    shutil.rmtree(root / "Test")
    (root / "Test.csv").unlink()
    assert_whole_tracks(*contents(root)[0])


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: "Traffic signs\n\n" + text.replace(",", "\t").replace("\n", "\n\n") + "\t\t\n",
        lambda text: text.lower().replace("/", "\\"),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
        lambda text: text.replace(",T", ".0, T").replace("ClassId", '"Class ID"'),
    ],
)
def test_a_table_that_was_saved_again_reads_the_same(tmp_path, resave):
    expected = contents(kaggle(tmp_path))
    for table in tmp_path.glob("*.csv"):
        table.write_text(resave(table.read_text()), newline="")
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("9,10,1,1,8,8,stop,Test/00000.png", "line 6: cannot read ClassId from 'stop'"),
        ("9,10,1,1,8,8,2,Test/00000.png", "also listed with the class 14"),
        ("9,10,1,1,8,8,2,Test/../Meta/0.png", "there is no image"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, words):
    with (kaggle(tmp_path) / "Test.csv").open("a") as table:
        table.write(row)
    with pytest.raises(JaxwirError, match=words):
        contents(tmp_path)


def test_own_names_a_missing_class_and_missing_test_labels(tmp_path):
    official(tmp_path)
    (tmp_path / "signnames.csv").write_text('ClassId,SignName\n14,"Halt, bitte"\n')
    np.testing.assert_equal(sources.load(str(tmp_path), 8).classes, ["limit 50", "Halt, bitte", "roundabout"])
    shutil.rmtree(tmp_path / "Final_Training" / "Images" / "00040")
    (*_, test), (skipped,) = contents(tmp_path)
    assert ([sign for _, sign, *_ in test], skipped.split("/")[-1]) == (
        [14, 2, 14],
        "00002.ppm: class 40 has no training images",
    )
    (tmp_path / "Final_Test" / "GT-final_test.csv").unlink()
    with pytest.raises(JaxwirError, match="GTSRB_Final_Test_GT"):
        contents(tmp_path)
