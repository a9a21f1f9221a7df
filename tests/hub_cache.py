"""A model as the hub's client keeps it, for use with HF_HUB_OFFLINE."""

import shutil

HUB_ID = "some/model"


def cache_as_hub_model(folder, cache, commit):
    """Makes that commit the main branch, and returns its folder."""
    repository = cache / "models--some--model"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return shutil.copytree(folder, repository / "snapshots" / commit)
