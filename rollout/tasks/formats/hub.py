"""Rows of a Hugging Face dataset, named as hf:NAME[:CONFIG][@SPLIT]."""

import re
from pathlib import Path
from typing import Any

from rollout.errors import InputError, require, suggest
from rollout.tasks.formats.rows import Rows

_DATASET = re.compile(r"hf:(?!//)(?P<name>[^:@]+)(?::(?P<config>[^:@]+))?(?:@(?P<split>.+))?")


def is_dataset_name(source: str) -> bool:
    return source.startswith("hf:")


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    )


def read_dataset(source: str) -> Rows:
    from rollout.tasks.formats.arrow_rows import BATCH_ROWS, batch_rows

    parts = _DATASET.fullmatch(source)
    if parts is None:
        raise InputError("name a dataset as hf:NAME[:CONFIG][@SPLIT], such as hf:openai/gsm8k:main@train")
    dataset = _load(parts["name"], parts["config"], parts["split"])
    if isinstance(dataset, dict):
        require(
            parts["split"] or len(dataset) == 1,
            f"it has the splits {', '.join(dataset)}; name one, as in {source}@{next(iter(dataset))}",
        )
        split = parts["split"] or next(iter(dataset))
        require(split in dataset, f"no split {split!r}. {suggest(split, dataset)}")
        dataset = dataset[split]
    yield from batch_rows(dataset.with_format("arrow").iter(BATCH_ROWS))


def _load(name: str, config: str | None, split: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError("reading it needs the datasets library, our datasets extra: pip install datasets") from None
    try:
        if not is_saved_dataset(Path(name)):
            return datasets.load_dataset(name, config, split=split)
        saved = datasets.load_from_disk(name)
    # Its errors for a wrong name, a missing config, no access and no network have no base in common.
    except Exception as error:
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise InputError(f"cannot load it (the form is hf:NAME[:CONFIG][@SPLIT]): {cause}") from error
    require(not config, f"a saved dataset has no configs; remove :{config}")
    require(not split or isinstance(saved, dict), f"this saved dataset has no splits; remove @{split}")
    return saved
