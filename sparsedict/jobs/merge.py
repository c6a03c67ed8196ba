"""Merging a directory of shards into one file."""

from pathlib import Path

from .._files import ProgressCallback, StrPath, check_output
from ..storage.codes import open_codes
from ..storage.codes_file import create_codes_file
from ..storage.container import check_hdf5_extension
from ..storage.models import load
from ..storage.shards import ShardedCodesReader
from .summary import Summary, make_summary


def merge_codes(
    source: StrPath, target: StrPath, *, overwrite: bool = False, progress: ProgressCallback | None = None
) -> Summary:
    """Merge the shard directory `source` into the single codes file `target`, in bounded memory.

    Parameters
    ----------
    source : path
        A directory from ``encode_file(..., sharded=True)``. It is not modified.
    target : path
        The HDF5 file to write. It is created atomically.
    overwrite : bool, default False
        Replace an existing target.
    progress : callable, optional
        Called with the number of merged signals and their total.

    Returns
    -------
    Summary
        Equal to the summary that `encode_file` returned.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("signals.npy", 3 * np.eye(4))
    >>> _ = sd.encode_file("signals.npy", "codes", np.eye(4), alpha=1.0, sharded=True)
    >>> sd.merge_codes("codes", "codes.h5").n_signals
    4
    """
    check_hdf5_extension(target)
    with open_codes(source) as reader:
        if not isinstance(reader, ShardedCodesReader):
            raise ValueError(f"source={source} is one file already; specify a directory of shards")
        check_output(Path(target), reader.files, overwrite=overwrite)
        with create_codes_file(target, load(source), reader.settings, overwrite=overwrite) as writer:
            for shard in reader.iter_shards():
                writer.add_shard(shard, shard.read_inputs())
                if progress:
                    progress(writer.counts.n_signals, reader.n_signals)
        return make_summary(writer.counts, writer.inputs, reader.n_atoms, reader.settings)
