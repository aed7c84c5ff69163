"""A rank's part in getting the weights to the generators."""

from storage.folder import Folder
from training.trainer import export
from training.trainer.policy import Policy


class Publisher:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def publish(self, folder: Folder, path: str, probe: list[int], with_weights: bool) -> list[str]:
        """Write the weights for the generators. They are scratch, so they are not made durable."""
        staged = export.write_probe(self._policy, folder, path, probe)
        if with_weights:
            staged |= export.write_for_generators(self._policy, folder, path)
        for target, local in staged.items():
            folder.share(local, target)
        return list(staged)

    def close(self) -> None:
        pass
