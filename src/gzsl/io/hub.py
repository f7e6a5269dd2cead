"""Downloads from the Hugging Face hub, pinned to commits since an owner can replace weights."""

import logging
import re
from pathlib import Path

from gzsl.errors import GzslError

# The models that the defaults and the docs name. Others follow `main`, or a given name@revision.
_PINNED_COMMITS = {
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "timm/ViT-B-16-SigLIP": "41f575766f40e752fdd1383e9565b7f02388c1c4",
    "timm/ViT-B-16-SigLIP2": "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    "timm/deit_small_patch16_224.fb_in1k": "91327a9c99f98fe6b524cd4d397b7226b80e1365",
    "timm/deit_tiny_patch16_224.fb_in1k": "80e968688553f219e4a86f940ed945a23709c16f",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/vit_base_patch32_clip_224.openai": "a6f597a30f7b82c51704746581f9a4e41421e878",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}


class MissingHubFile(GzslError):
    """A file that the repository lacks, or that is not cached while the hub is unreachable."""


def split_revision(name: str) -> tuple[str, str | None]:
    """Split 'owner/name@revision'. The revision defaults to the pinned commit, or to None."""
    repository, _, revision = name.partition("@")
    return repository, revision or _PINNED_COMMITS.get(repository)


def resolve_commit(repository: str, revision: str | None, filename: str, setting: str) -> str:
    """Return the commit hash that `revision` currently refers to.

    Unless `revision` is a hash, this downloads `filename`, which should be a small file of the
    repository. `setting` and the errors are as for `download_file`.
    """
    if revision is not None and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return download_file(repository, revision, filename, setting).parent.name


def download_file(repository: str, revision: str | None, filename: str, setting: str) -> Path:
    """Return the cached path of `filename` at `revision` (None for `main`), downloading if needed.

    `setting` is the name in params.yaml that the error message suggests changing. Raise
    `MissingHubFile` if the file is absent or unreachable, and `GzslError` for any other failure.
    """
    from huggingface_hub import errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the hub client's errors share no base class
        remedy = "Check the connection"
        if isinstance(error, errors.RemoteEntryNotFoundError):
            remedy = "The repository has no such file. Choose another model"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            remedy = "Check the name, the revision and your access to the repository"
        error_type = MissingHubFile if isinstance(error, errors.EntryNotFoundError) else GzslError
        raise error_type(
            f"cannot download {filename} of {repository} from the Hugging Face hub: "
            f"{str(error)[:400]}\n"
            f"{remedy}, or set {setting} to a folder with the model's files"
        ) from error
