"""Parts are written and read a little at a time, and damage is never read back as data."""

import dataclasses
import io
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout import RolloutError, read_run
from rollout.runs import parquet
from rollout.runs.checksum import Checksums
from rollout.runs.folder import RunFolder
from tests.support.trajectories import episode, row, with_tool_turn


def contents(groups):
    def fields(record):
        values = (getattr(record, known.name) for known in dataclasses.fields(record) if known.name != "rows")
        return [value.tobytes() if isinstance(value, np.ndarray) else value or None for value in values]

    return [[(fields(one), list(map(fields, one.rows))) for one in group] for group in groups]


def mixed_groups():
    plain = with_tool_turn([5], [6], [7], [8, 9], version=3)
    taught = dataclasses.replace(plain, teacher_logprobs=2 * plain.logprobs)
    return [
        [
            episode(plain, taught, group=name),
            episode(group=name, sample=1, error="boom"),
            episode(taught, group=name, sample=2),
        ]
        for name in "abc"
    ]


def written(folder, groups):
    with RunFolder(folder, {}, {}) as run:
        run.write_part(1, "train", 1, groups)
        return run.parts()[0]


@pytest.mark.parametrize("row_group_bytes", [1, 300, 10**6])
def test_episodes_and_groups_may_straddle_row_groups(tmp_path, monkeypatch, row_group_bytes):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", row_group_bytes)
    part = written(tmp_path, mixed_groups())
    assert (pq.read_metadata(part).num_row_groups == 1) == (row_group_bytes == 10**6)
    assert contents(read_run(tmp_path)) == contents(mixed_groups())
    teacher = pq.read_table(part)["teacher_logprobs"].to_pylist()
    assert teacher[0] is teacher[2] is None and [value is None for value in teacher[1]] == [1, 0, 1, 0, 0]


def test_a_part_without_groups_opens(tmp_path):
    assert parquet.read_trajectories(written(tmp_path, [])) == []


def test_a_part_that_someone_sorted_and_saved_again_has_no_checksum_and_the_same_groups(tmp_path):
    part = written(tmp_path, mixed_groups())
    pq.write_table(pq.read_table(part).sort_by("sample"), part)
    assert contents(read_run(tmp_path)) == contents(mixed_groups())


def is_damaged(file):
    try:
        Checksums(file).check_footer()
        Checksums(file).check_body()
    except OSError:
        return True
    return False


def test_a_flipped_bit_anywhere_is_refused_or_changes_nothing(tmp_path):
    part = written(tmp_path, mixed_groups())
    good, expected, unnoticed = part.read_bytes(), contents(mixed_groups()), []
    for position in range(len(good)):
        damaged = bytearray(good)
        damaged[position] ^= 1 << position % 8
        if not is_damaged(io.BytesIO(damaged)):
            unnoticed.append(position)
        elif position % 97:
            continue
        part.write_bytes(damaged)
        if position in unnoticed:
            assert contents(read_run(tmp_path)) == expected
        else:
            with pytest.raises(RolloutError, match=rf"{part.name}.*restore it"):
                next(read_run(tmp_path))
    # Only a flip in the checksum's own label goes unnoticed.
    start = good.rindex(b"rollout-crc32:")
    assert set(unnoticed) <= set(range(start, start + 30))


def test_other_readers_can_check_pages(tmp_path):
    part = written(tmp_path, mixed_groups())
    column = pq.read_metadata(part).row_group(0).column(parquet.SCHEMA.get_field_index("logprobs"))
    damaged = bytearray(part.read_bytes())
    damaged[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(pa.BufferReader(damaged), page_checksum_verification=True)


def test_saving_and_reading_hold_only_a_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 200_000)
    own = row([5], [6] * 10_000, text="word" * 10_000)
    groups = [[episode(own, group=str(group))] for group in range(200)]
    written(tmp_path / "imports", groups[:1])
    next(read_run(tmp_path / "imports"))
    tracemalloc.start()
    try:
        written(tmp_path / "run", groups)
        tokens = sum(group[0].rows[0].sampled_tokens for group in read_run(tmp_path / "run"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tokens == 2_000_000 and peak < 1.5 * tokens
