"""From a source's path to its tables: files, a Hugging Face data set or a user's function."""

import glob
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import fsspec
from fsspec.utils import infer_compression

from rollout.code import Code, is_code, target_of, user_traceback
from rollout.data.config import Source
from rollout.data.formats import BadRow, IsHeader, Rows, read_csv, read_json, read_parquet
from storage.errors import InputError

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".csv", ".tsv")
_FORMATS = "a .jsonl, .json, .parquet, .csv or .tsv file"
_SPLIT_IN_PATH = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_EVAL_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


@dataclass(frozen=True)
class Table:
    """Rows that share their columns. Nothing is read until `rows` is."""

    label: str
    """What errors call it."""
    unit: str
    """What its rows' numbers count: "line" or "row"."""
    rows: Rows
    folder: str = ""
    """Where its images' relative paths start from."""


def tables(source: Source, code: Code, is_eval: bool, is_header: IsHeader) -> list[Table]:
    """The tables of `source`, in a fixed order."""
    path = source.path
    if _is_hub(path):
        return [Table(path, "row", _dataset_rows(source, is_eval))]
    if source.subset:
        raise InputError(f"{path}: only an hf: data set has subsets; remove subset")
    if is_code(path):
        found = [Table(path, "row", _function_rows(path, code))]
    else:
        fs, root = fsspec.url_to_fs(path)
        if fs.isfile(root):
            found = [_file_table(fs, root, path, is_header)]
        elif fs.isfile(f"{root}/dataset_dict.json") or fs.isfile(f"{root}/state.json"):
            return [Table(path, "row", _dataset_rows(source, is_eval))]
        else:
            return [_file_table(fs, file, file, is_header) for file in _files(fs, root, source, is_eval)]
    if source.split:
        raise InputError(f"{path}: only a data set or a folder has splits; remove split")
    return found


@contextmanager
def reading(label: str, unit: str = "row") -> Iterator[None]:
    """Whatever goes wrong in the block is bad input in the file `label`."""
    try:
        yield
    except InputError:
        raise
    except BadRow as error:
        raise InputError(f"{label}, {unit} {error.number}: {error}") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise InputError(f"{label} is not UTF-8 text, near {near!r}; save it as UTF-8") from None
    except Exception as error:
        # Each file system, codec and format has exceptions of its own, with no common base.
        raise InputError(f"{label} cannot be read: {type(error).__name__}: {error!s:.500}") from None


def default_names(sources: list[Source]) -> list[str]:
    """Each source's stem, or the end of its path where two share one (math/train and code/train)."""
    paths = [_plain_path(source) for source in sources]
    stems = [path.name if _is_hub(source.path) else path.stem for source, path in zip(sources, paths, strict=True)]
    return [
        stem if stems.count(stem) == 1 else "/".join(filter(None, [*path.parts[-2:], source.subset, source.split]))
        for source, path, stem in zip(sources, paths, stems, strict=True)
    ]


def _plain_path(source: Source) -> PurePosixPath:
    """The path without protocol, credentials, query, compression or wildcards."""
    if is_code(source.path) and not target_of(source.path).endswith(".py"):
        # A module's data set has the name that its file's would.
        return PurePosixPath(target_of(source.path).replace(".", "/") + ".py" + source.path[source.path.rindex(":") :])
    path = PurePosixPath(re.sub(r"^\w+://([^/]*@)?|^hf:|\?\w+=.*", "", source.path))
    while re.search(r"[*?]", str(path)):
        path = path.parent
    if infer_compression(path.name):
        path = path.with_suffix("")
    return path if path.name else PurePosixPath("data")


def _is_hub(path: str) -> bool:
    return path.startswith("hf:") and not path.startswith("hf://")


def _suffix(file: str) -> str:
    path = PurePosixPath(file.lower())
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix


def _files(fs: Any, root: str, source: Source, is_eval: bool) -> list[str]:
    """The data files of a folder or glob."""
    path = source.path
    is_folder = fs.isdir(root)
    if is_folder:
        matches = fs.find(root)
    elif glob.has_magic(root):
        matches = fs.glob(root)
        root = re.split(r"[*?\[]", root)[0].rpartition("/")[0]
    else:
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and _suffix(path) not in _SUFFIXES
        hint = f"; for the Hugging Face data set, write hf:{path}" if is_hub_id else ""
        try:
            # Unlike isfile, this says why a remote store cannot be read.
            fs.info(root)
        except FileNotFoundError:
            raise InputError(f"{path}: no such file or folder{hint}") from None
        raise InputError(f"{path} is not a regular file or a folder")
    inside = {file: file.removeprefix(root) for file in sorted(matches) if _suffix(file) in _SUFFIXES}
    # Editors, macOS and Spark leave such files beside the data.
    files = [file for file, name in inside.items() if not re.search(r"/[._~]", name)]
    if not files:
        raise InputError(f"{path}: found no data files; expected {_FORMATS}")
    splits: dict[str, list[str]] = {}
    for file in files:
        match = _SPLIT_IN_PATH.search(inside[file].lower())
        splits.setdefault(match[0] if match else "", []).append(file)
    # A folder with train.parquet and test.parquet must not be trained on whole.
    if source.split or (is_folder and len(splits.keys() - {""}) > 1):
        return splits[_split(source, splits.keys() - {""}, is_eval)]
    return files


def _split(source: Source, splits: Collection[str], is_eval: bool) -> str:
    usual = [*splits] if len(splits) == 1 else _EVAL_SPLITS if is_eval else ["train"]
    for split in [source.split] if source.split else usual:
        if split in splits:
            return split
    wanted = source.split or usual[0]
    raise InputError(f"{source.path} has no split {wanted!r}; set the source's split to one of {sorted(splits)}")


def _file_table(fs: Any, file: str, label: str, is_header: IsHeader) -> Table:
    name = re.sub(r"\?\w+=.*", "", file)
    suffix = _suffix(name)
    if suffix == ".py":
        raise InputError(f"{label}: name the function that gives the rows, as in {label}:rows")
    if suffix not in _SUFFIXES:
        raise InputError(f"{label}: expected {_FORMATS}; save or rename it as one")
    is_parquet = suffix in (".parquet", ".pq")

    def rows() -> Rows:
        with fs.open(file, "rb", compression=infer_compression(name)) as stream:
            if is_parquet:
                yield from read_parquet(stream)
            elif "json" in suffix:
                yield from read_json(stream)
            else:
                yield from read_csv(stream, "\t,;|" if suffix == ".tsv" else ",;\t|", is_header)

    return Table(
        label,
        "row" if is_parquet else "line",
        rows(),
        posixpath.dirname(file if "file" in fs.protocol else fs.unstrip_protocol(file)),
    )


def _function_rows(spec: str, code: Code) -> Rows:
    function = code.load(spec)
    try:
        yield from enumerate(map(_plain, function()), 1)
    except (Exception, SystemExit) as error:
        raise InputError(f"{spec} should take no arguments and return rows, but:\n{user_traceback(error)}") from None


def _plain(value: Any) -> Any:
    """`value` without the arrays, scalars and missing values of NumPy and pandas."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if str(value) in ("nan", "<NA>", "NaT") else value


def _dataset_rows(source: Source, is_eval: bool) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source.path} is a Hugging Face data set: pip install 'rollbook[datasets]'") from None
    if _is_hub(source.path):
        data = datasets.load_dataset(source.path.removeprefix("hf:"), source.subset, split=source.split)
    else:
        fs, root = fsspec.url_to_fs(source.path)
        data = datasets.load_from_disk(fs.unstrip_protocol(root))
        if source.split and not isinstance(data, dict):
            raise InputError(f"{source.path} holds a single split; remove split")
    if isinstance(data, dict):
        data = data[_split(source, data.keys(), is_eval)]
    for name, feature in data.features.items():
        # As their files: Pillow's images would have to be decoded, and then saved anew.
        if isinstance(feature, datasets.Image):
            data = data.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            data = data.cast_column(name, datasets.Sequence(datasets.Image(decode=False)))
    yield from enumerate(_unbatched(data.with_format(None).iter(64)), 1)


def _unbatched(batches: Iterator[dict[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))
