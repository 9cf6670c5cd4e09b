import numpy as np
import pytest

from distlm.errors import DamagedError
from distlm.store.folder import Folder
from distlm.store.tensors import read_rows, write_piece


def stored(folder, table, owners, piece_rows):
    held = [range(owner, len(table), owners) for owner in range(owners)]
    blocks = [rows[at : at + piece_rows] for rows in held for at in range(0, len(rows), piece_rows)]
    return [write_piece(folder, "", "table", rows, table[rows]) for rows in blocks]


@pytest.mark.parametrize("seed", range(20))
def test_rows_dealt_to_some_owners_are_read_by_any_others(tmp_path, seed):
    size, writers, readers, piece_rows = np.random.RandomState(seed).randint(1, [60, 9, 9, 12]).tolist()
    folder, table = Folder(tmp_path), np.arange(2.0 * size).reshape(size, 2)
    pieces = stored(folder, table, writers, piece_rows)
    for rows in [range(size // 3, size), *(range(reader, size, readers) for reader in range(readers))]:
        found = np.full((len(rows), 2), np.nan)
        for place, values in read_rows(folder, pieces, "table", rows):
            found[place] = values
        np.testing.assert_array_equal(found, table[list(rows)])


@pytest.mark.parametrize("shape", [(1000,), (1000, 30)])
@pytest.mark.parametrize("touched", [[], [0, 7, 999]])
def test_a_sparse_piece_stores_no_row_of_zeros(tmp_path, shape, touched):
    folder, table = Folder(tmp_path), np.zeros(shape)
    table.reshape(1000, -1)[touched, -1] = -3
    piece = write_piece(folder, "", "table", range(1000), table, sparse=True)
    ((_, values),) = read_rows(folder, [piece], "table", range(1000))
    np.testing.assert_array_equal(values, table, strict=True)
    assert (tmp_path / piece["file"]).stat().st_size < 1200 + table[touched].nbytes


def test_an_owner_reads_no_other_owners_files(tmp_path):
    folder = Folder(tmp_path)
    pieces = stored(folder, np.arange(12.0), 3, 99)
    folder.delete(pieces[0]["file"])
    assert [values.tolist() for _, values in read_rows(folder, pieces, "table", range(1, 12, 3))] == [
        [1, 4, 7, 10]
    ]
    with pytest.raises(DamagedError, match="lacks rows of table"):
        list(read_rows(folder, pieces[1:], "table", range(12)))
