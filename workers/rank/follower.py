"""A TP rank other than the first. It carries out that rank's plans, and decides nothing."""

from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ...parallel.sync import StepSync
from ...parallel.transport import Post
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.scheduler_output import StepPlan
from ..engine.loading import NewRecorder
from ..engine.startup import load_rank
from ..runner.model_runner import Launched, Runner


class Follower:
    def __init__(self, runner: Runner, mesh: Mesh) -> None:
        self.runner, self._sync, self._pulse = runner, StepSync(mesh), mesh.pulse

    def run(self) -> None:
        while True:
            self.step()

    def step(self) -> Launched:
        """Sleeps until there is one. It need not wait for the device, which keeps all that the next step needs."""
        with self._pulse.resting():
            self._sync.wake(has_work=False, wait=True)
        packed, passes = self._sync.follow()
        return self.runner.launch(StepPlan.unpack(packed), passes)


def start_follower(
    config: EngineConfig,
    checkpoint: Checkpoint,
    mesh: Mesh,
    ops: Ops | None = None,
    new_recorder: NewRecorder | None = None,
    post: Post | None = None,
) -> Follower:
    return Follower(load_rank(config, checkpoint, mesh, ops, new_recorder, post).runner, mesh)
