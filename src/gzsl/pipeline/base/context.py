"""The parameters and directories with which a stage runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from gzsl.config.params import Params
from gzsl.datasets.schema import Images


@dataclass(frozen=True)
class StageContext:
    """The argument of every stage function.

    Attributes:
        params: The validated parameters.
        project_directory: The base of all outputs, and of the relative paths in `params`.
        workspace: The absolute path of the user's project, which holds the feature cache and the
            resume state. It differs from `project_directory` in a queued or temporary DVC
            experiment, which runs in a copy.
        source_directory: The directory with dvc.yaml, src/ and stages/, from which resume keys
            are computed. If it is None, an interrupted stage restarts from the beginning.
    """

    params: Params
    project_directory: Path
    workspace: Path
    source_directory: Path | None = None

    def resolve(self, path: Path) -> Path:
        """Return `path` joined to the project directory. An absolute path is unchanged."""
        return self.project_directory / path

    def resolve_all(self, paths: Mapping[str, Path]) -> dict[str, Path]:
        """Return `paths` with every value resolved."""
        return {name: self.resolve(path) for name, path in paths.items()}

    def resolve_settings[Settings: BaseModel](self, settings: Settings) -> Settings:
        """Return a copy of a section of `params` with every path resolved."""
        paths = {name: value for name, value in settings if isinstance(value, Path)}
        return settings.model_copy(update=self.resolve_all(paths))

    def read_images(self, path: Path) -> Images:
        """Read the image table at the project-relative `path`, and resolve its `root`."""
        images = Images.read(self.resolve(path))
        if images.root is None:
            return images
        return replace(images, root=self.resolve(Path(images.root)).as_posix())

    def run_distributed(self, job: Callable[[StageContext], None]) -> None:
        """Run `job` in every process that the `runtime` section asks for."""
        from gzsl.runtime import distributed  # imports torch

        distributed.run_distributed(lambda _: job(self))(self.params)

    @contextmanager
    def open_resume_directory(self, stage_name: str) -> Iterator[Path]:
        """Yield a directory for the intermediate state of a stage, and delete it on success.

        `stage_name` is the name in dvc.yaml, such as 'extract@tuned'. The directory is in the
        workspace, because DVC deletes the copy in which an experiment runs.
        """
        if self.source_directory is None:
            with TemporaryDirectory(prefix=".resume-", dir=self.workspace) as directory:
                yield Path(directory)
            return

        # These modules import torch.
        from gzsl.runtime.checkpoint import open_resume_directory
        from gzsl.runtime.resume_key import compute_resume_key

        compute_key = partial(
            compute_resume_key,
            self.source_directory,
            self.project_directory,
            stage_name,
            self.params,
        )
        # Only a run in the workspace deletes the states of other keys: experiments may need them.
        is_workspace_run = self.workspace == self.project_directory.resolve()
        with open_resume_directory(
            self.workspace / ".resume", stage_name, compute_key, is_workspace_run
        ) as resume_directory:
            yield resume_directory
