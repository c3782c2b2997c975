"""However data is edited between two runs, the second never validates on what the first trained on.

Each row's content is its own number, so the batches show which rows a split has.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.data import Arrays, Datasets, Text, Tokens
from harness.data.seen_rows import History, SeenRows
from harness.engine.feed import BatchSplit
from harness.errors import InputError

SHARES = st.sampled_from([None, 0.05, 0.1, 0.3])
CONTEXT = 40


def grown(rows, rng):
    new_rows = rng.integers(10**5, 10**6, rng.integers(1, len(rows)))
    return np.insert(rows, rng.choice([0, len(rows) // 2, len(rows)]), new_rows)


def cut(rows, rng):
    count = rng.integers(1, len(rows) // 3)
    return rows[count:] if rng.random() < 0.5 else rows[:-count]


def shuffled(rows, rng):
    return rng.permutation(rows)


def unchanged(rows, rng):
    return rows


EDITS = st.sampled_from([grown, cut, shuffled, unchanged])


def arrays(rows, share, folder):
    path = Path(folder, "rows.npz")
    np.savez(path, x_train=rows.astype("float32"), y_train=rows % 2)
    return Arrays(path=path, val_fraction=share)


def dataset(rows, share, folder):
    examples = [(torch.tensor([row]), row % 2) for row in rows.tolist()]
    return Datasets(train=examples, test=[(torch.tensor([-1]), 0)], val_fraction=share)


def load(source, earlier=None, purpose="train"):
    """Load a source for a run that starts from the weights that the feed `earlier` trained."""
    if earlier:
        history = History(SeenRows.from_stored(earlier.info.seen_rows), purpose)
        source = source.with_defaults({"history": history})
    return source.load(0, torch.device("cpu"))


def inputs_of(feed, split):
    return torch.cat([batch[0] for batch, _ in feed.evaluate(split, BatchSplit())])


def rows_of(feed, split):
    return set(inputs_of(feed, split).long().flatten().tolist())


@pytest.mark.parametrize("make_source", [arrays, dataset])
@given(
    seed=st.integers(0, 99),
    first_share=SHARES,
    generations=st.lists(st.tuples(EDITS, SHARES), min_size=1, max_size=2),
)
def test_no_trained_row_is_validated_on(make_source, seed, first_share, generations):
    rng = np.random.default_rng(seed)
    rows = np.arange(100)
    with tempfile.TemporaryDirectory() as folder:
        feed = load(make_source(rows, first_share, folder))
        trained = rows_of(feed, "train")
        share_before = first_share
        for edit, share in generations:
            rows = edit(rows, rng)
            source = make_source(rows, share, folder)
            try:
                feed = load(source, feed)
            except InputError as refusal:
                assert refusal.key == "val_fraction"
                has_lost_its_rows = not rows_of(feed, "val") & set(rows)
                assert (share or 0.1) > (share_before or 0.1) or has_lost_its_rows
                return
            trained |= rows_of(feed, "train")
            assert not rows_of(feed, "val") & trained
            assert feed.sizes["train"] == source.train_size()

            resumed = load(source, feed, "resume")
            for split in ("train", "val"):
                assert torch.equal(inputs_of(resumed, split), inputs_of(feed, split))
            share_before = share


@pytest.mark.parametrize("make_source", [arrays, dataset])
def test_held_out_rows_stay_held_out_and_other_data_is_split_afresh(make_source):
    rows = np.arange(200)
    first = load(make_source(rows, None, "."))
    assert first.sizes["val"] == 20
    reordered = make_source(np.append(rows[::-1], 200), None, ".")
    assert rows_of(load(reordered, first), "val") == rows_of(first, "val")
    other = make_source(rows + 1000, None, ".")
    assert rows_of(load(other, first), "val") == rows_of(load(other), "val")


def test_trained_rows_that_move_into_a_stored_validation_set_are_left_out(caplog):
    def source(train, val):
        np.savez("rows.npz", x_train=train * 1.0, y_train=train % 2, x_val=val * 1.0, y_val=val % 2)
        return Arrays(path="rows.npz")

    rows = np.arange(30)
    first = load(source(rows[:20], rows[20:]))
    moved = source(rows[:17], rows[17:])
    second = load(moved, first)
    assert rows_of(second, "val") == set(range(20, 30))
    assert rows_of(load(moved, second, "resume"), "val") == set(range(20, 30))
    assert "trained on 3 of 13 validation rows" in caplog.text
    swapped = source(rows[20:], rows[:20])
    with pytest.raises(InputError, match="trained on all 20 rows"):
        load(swapped, first)
    assert load(swapped, first, "evaluate").sizes["val"] == 20
    assert "20 of the 20 rows of the validation set are also training rows" in caplog.text


def text(rows, share, folder):
    """Each row is a line of 100 bytes, which no other line has a passage in common with."""
    lines = [np.random.default_rng(row).integers(97, 123, 100, np.uint8) for row in rows.tolist()]
    path = Path(folder, "text.txt")
    np.concatenate(lines).tofile(path)
    return Text(path=path, context=CONTEXT, val_fraction=share)


def tokens(rows, share, folder):
    path = text(rows, share, folder).path
    return Tokens(
        path=path, dtype="uint8", vocab_size=256, context=CONTEXT, val_fraction=share or 0.1
    )


@pytest.mark.parametrize("make_source", [text, tokens])
@given(seed=st.integers(0, 99), first_share=SHARES, edit=EDITS, share=SHARES)
def test_no_trained_text_is_validated_on(make_source, seed, first_share, edit, share):
    rows = np.arange(100)
    with tempfile.TemporaryDirectory() as folder:
        first = load(make_source(rows, first_share, folder))
        trained = inputs_of(first, "train").byte().numpy().tobytes()
        source = make_source(edit(rows, np.random.default_rng(seed)), share, folder)
        try:
            second = load(source, first)
        except InputError as refusal:
            assert refusal.key == "val_fraction"
            assert edit is not unchanged or (share or 0.1) > (first_share or 0.1)
            return
        windows = inputs_of(second, "val")
        assert not any(window.byte().numpy().tobytes() in trained for window in windows)
        assert torch.equal(inputs_of(load(source, second, "resume"), "val"), windows)


@pytest.mark.parametrize("make_source", [text, tokens])
def test_appended_text_and_other_text_are_accepted_whole(make_source):
    first = load(make_source(np.arange(100), None, "."))
    for rows in (np.arange(130), np.arange(1000, 1100)):
        source = make_source(rows, None, ".")
        assert load(source, first).sizes == load(source).sizes
